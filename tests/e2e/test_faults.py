"""Daemons die, nodes stay away and disks fill. No result is lost, doubled or wrongly blamed."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from dsec import api
from tests.support.leftovers import is_alive, processes
from tests.support.waiting import TIME_SCALE, wait_until

pytestmark = pytest.mark.kernel

QUICK_LOSS = f"[controller]\nnode_timeout_s = {2 * TIME_SCALE}\n"
UNTIL_GO = "echo $DSEC_ATTEMPT >> starts; until [ -e go ]; do sleep 0.02; done; echo done"


def starts(cluster):
    path = cluster.folder / "starts"
    return path.read_text().split() if path.exists() else []


def own_processes(cluster, command):
    """The pids of this cluster's processes with that name."""
    pids = processes(cluster.home)
    return [pid for pid in pids if Path(f"/proc/{pid}/comm").read_text().strip() == command]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow_but("1")
def test_killing_either_daemon_at_random_loses_and_doubles_nothing(new_cluster, seed):
    """The count is kept outside DSec: each script appends to a file as it starts and ends."""
    cluster, chance = (
        new_cluster(config="[controller]\nnode_timeout_s = 600\n"),
        random.Random(seed),
    )
    script = """i=$DSEC_ARRAY_TASK_ID; echo $i >> /count/starts
        case $i in *00) sleep 1.5 ;; esac
        echo "output $i"; echo $i > $DSEC_RESULT; echo $i >> /count/ends"""
    count, kills = int(1200 / TIME_SCALE), 10 if TIME_SCALE == 1 else 4
    job = cluster.submit(f"--image host -a 1-{count} -c 0.5 --bind .:/count", stdin=script)

    for kill in range(kills):
        # A moment in the sweep's progress, so that every kill lands while it runs.
        mark = count * (kill + chance.random()) / (kills + 2)
        wait_until(lambda mark=mark: len(starts(cluster)) >= mark, "the sweep to go on")
        time.sleep(chance.random() / 100)
        for daemon in chance.choice([["dsecctld"], ["node1"], ["node1"], ["dsecctld", "node1"]]):
            cluster.kill(daemon)
        cluster.up()

    tasks = cluster.wait(job, timeout_s=120)
    once_each = Counter(str(index) for index in range(1, count + 1))
    assert Counter(starts(cluster)) == once_each
    assert Counter((cluster.folder / "ends").read_text().split()) == once_each
    assert [(task["index"], task["state"], task["attempts"], task["result"]) for task in tasks] == [
        (index, "COMPLETED", 1, index) for index in range(1, count + 1)
    ]
    assert all(cluster.log(task) == f"output {task['index']}\n" for task in tasks[::10])
    cluster.down()
    assert cluster.leftovers() == []


def test_a_task_ends_and_keeps_to_its_limit_while_both_daemons_are_away(new_cluster):
    cluster = new_cluster()
    ending = cluster.submit(f"--wrap '{UNTIL_GO}; echo 7 > $DSEC_RESULT'")
    limited = cluster.submit(f"-t {3 * TIME_SCALE}s --wrap 'echo 1 >> starts; exec sleep 600'")
    wait_until(lambda: len(starts(cluster)) == 2)
    cluster.kill("node1")
    cluster.kill("dsecctld")
    cluster.write("go", "")
    wait_until(lambda: all("agent" in name for name in processes(cluster.home).values()))
    cluster.up()
    (task,) = cluster.wait(ending)
    assert (task["state"], task["result"], cluster.log(task)) == ("COMPLETED", 7, "done\n")
    assert cluster.wait(limited)[0]["state"] == "TIMEOUT"
    assert starts(cluster) == ["1", "1"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow_but("19")
def test_a_node_that_stays_away_has_its_task_requeued_and_its_stale_one_killed(new_cluster, how):
    cluster = new_cluster(nodes=2, config=QUICK_LOSS)
    job = cluster.submit(
        "--wrap 'echo $DSEC_ATTEMPT >> starts; [ $DSEC_ATTEMPT = 2 ] || sleep 600'"
    )
    (sleeper,) = wait_until(lambda: own_processes(cluster, "sleep"))
    away = cluster.tasks(job)[0]["node"]
    pid = cluster.pid(away)
    os.kill(pid, how)

    (task,) = cluster.wait(job)
    assert (task["state"], task["attempts"], starts(cluster)) == ("COMPLETED", 2, ["1", "2"])
    assert task["node"] != away
    assert is_alive(sleeper)
    if how == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    cluster.up()
    wait_until(lambda: not is_alive(sleeper), "the stale attempt to be killed")
    assert cluster.tasks(job) == [task]


@pytest.mark.parametrize(
    ("flag", "state", "attempts"), [("", "COMPLETED", 2), ("--no-requeue", "NODE_FAIL", 1)]
)
def test_a_sandbox_that_is_killed_from_outside_is_the_platforms_loss(
    new_cluster, flag, state, attempts
):
    cluster = new_cluster()
    job = cluster.submit(f"{flag} --wrap '[ $DSEC_ATTEMPT = 2 ] || exec sleep 600'")
    (sleeper,) = wait_until(lambda: own_processes(cluster, "sleep"))
    agent = int(Path(f"/proc/{sleeper}/stat").read_text().split()[3])
    os.kill(agent, signal.SIGKILL)
    (task,) = cluster.wait(job)
    assert (task["state"], task["attempts"]) == (state, attempts)


def test_a_launcher_that_dies_is_replaced_and_stops_no_sandbox(new_cluster):
    cluster = new_cluster()
    running = cluster.submit(f"--wrap '{UNTIL_GO}'")
    cluster.wait_for_state(running, "RUNNING")
    daemon = cluster.pid("node1")
    children = Path(f"/proc/{daemon}/task").glob("*/children")
    pids = [int(pid) for file in children for pid in file.read_text().split()]
    (launcher,) = [pid for pid in pids if "launcher" in Path(f"/proc/{pid}/comm").read_text()]
    os.kill(launcher, signal.SIGKILL)
    wait_until(lambda: not is_alive(launcher))
    assert cluster.finish("--image host --wrap true")["state"] == "COMPLETED"
    cluster.write("go", "")
    assert (cluster.wait(running)[0]["state"], starts(cluster)) == ("COMPLETED", ["1"])


@pytest.fixture
def small_disk(other_user):
    """Mounts a 4 MiB filesystem on a folder, and unmounts it after the clusters have gone."""
    mounted = []

    def mount(folder):
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", folder], check=True)
        mounted.append(folder)
        return folder

    def unmount():
        while mounted:
            subprocess.run(["umount", "--lazy", mounted.pop()], check=True)

    mount.undo = unmount
    yield mount
    unmount()


@pytest.mark.alone
def test_a_full_disk_under_the_output_file_is_the_platforms_failure(new_cluster, small_disk):
    cluster = new_cluster(config="[controller]\nmax_requeues = 0\n", start=False)
    small_disk(cluster.folder / "logs")
    cluster.up()
    task = cluster.finish("-o logs/out --wrap 'head -c 8M /dev/zero'")
    small_disk.undo()
    assert (task["state"], task["exit_code"]) == ("NODE_FAIL", 0)
    assert task["reason"] == "can't write the output: No space left on device"


@pytest.mark.alone
def test_a_full_store_is_the_platforms_failure(new_cluster, small_disk):
    cluster = new_cluster(config="[controller]\nmax_requeues = 0\n", start=False)
    (small_disk(cluster.home.store) / "filler").write_bytes(bytes(4 << 20))
    cluster.up()
    task = cluster.finish("--image host --wrap 'seq 100000'")
    small_disk.undo()
    assert (task["state"], "No space left on device" in task["reason"]) == ("NODE_FAIL", True)


@pytest.mark.alone
def test_a_node_with_a_full_disk_blames_no_task_and_takes_none_until_there_is_room(
    new_cluster, small_disk
):
    cluster = new_cluster(config='[node]\nmin_free_disk_bytes = "1M"\n' + QUICK_LOSS, start=False)
    disk = small_disk(cluster.home.node("node1").sandboxes)
    cluster.up()
    script = "[ $DSEC_ATTEMPT = 2 ] || { until [ -e go ]; do sleep 0.02; done; seq 9999 > /tmp/x; }"
    job = cluster.submit(f"--wrap '{script}'")
    cluster.wait_for_state(job, "RUNNING")
    subprocess.run(["cp", "/dev/zero", disk / "filler"], capture_output=True, check=False)
    cluster.write("go", "")
    wait_until(lambda: "disk is full" in cluster.call(api.NODES, api.Nothing())[0].reason)
    cluster.wait_for_state(job, "PENDING")
    (disk / "filler").unlink()
    (task,) = cluster.wait(job)
    cluster.down()
    small_disk.undo()
    assert (task["state"], task["attempts"]) == ("COMPLETED", 2)


def test_a_host_without_the_isolation_starts_no_node_and_says_what_is_missing(new_cluster):
    cluster = new_cluster(start=False)
    forbid = "echo 0 > /proc/sys/user/max_user_namespaces; exec dsec up"
    complaint = cluster.refused(["unshare", "--user", "--map-root-user", "sh", "-c", forbid])
    assert "user namespace" in complaint
    assert "max_user_namespaces" in complaint
