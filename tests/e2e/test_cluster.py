"""`dsec up`, `status`, `down` and `doctor`, and `LocalCluster`, with real daemons."""

import os
import re
import signal
from pathlib import Path

import pytest

from benchmarks.harness.ports import free_ports
from dsec import api
from dsec.config import Config, load_config
from dsec.home import Home
from dsec.units import GIB
from libdsec import Conflict, DSecError, InvalidRequest, LocalCluster
from tests.support.leftovers import is_alive, leftovers, recorded_cgroups
from tests.support.waiting import wait_until

UNTIL_RELEASED = "--wrap 'echo >>started; until [ -e release ]; do sleep 0.1; done'"
BREAK_NODE2 = 'mkdir -p "$DSEC_HOME/nodes/node2" && touch "$DSEC_HOME/nodes/node2/sandboxes"'


def pids(cluster):
    status = cluster.json("dsec status --json", check=False)
    return {"dsecctld": status["controller"]["pid"]} | {
        n["name"]: n["pid"] for n in status["nodes"]
    }


def sizes(cluster):
    nodes = cluster.call(api.NODES, api.Nothing())
    return {node.name: (node.cpu_millis / 1000, node.memory_bytes / GIB) for node in nodes}


def start_task(cluster):
    job = cluster.submit(UNTIL_RELEASED)
    wait_until((cluster.folder / "started").exists, "the task to start")
    return job


def test_status_names_the_running_daemons(cluster):
    controller, node = cluster.pid("dsecctld"), cluster.pid("node1")
    assert cluster.json("dsec status --json") == {
        "url": f"unix://{cluster.home.path}/dsec.sock",
        "controller": {"pid": controller},
        "nodes": [{"name": "node1", "pid": node}],
    }
    assert re.search(rf"node1 +running +{node}\n", cluster.output("dsec status"))


def test_daemons_share_no_session_folder_or_stream_with_the_terminal(cluster):
    for name, pid in pids(cluster).items():
        assert os.getsid(pid) == pid
        assert os.readlink(f"/proc/{pid}/cwd") == "/"
        streams = {os.readlink(f"/proc/{pid}/fd/{number}") for number in range(3)}
        assert streams == {"/dev/null", str(cluster.home.logs / f"{name}.stderr")}


def test_up_again_starts_nothing_and_says_which_flags_it_could_not_apply(cluster):
    before = pids(cluster)
    same, other = cluster.up("--cpus 4 --mem 8G"), cluster.up("--cpus 3")
    assert same.stdout.startswith("Nothing to start.\nnode1: 4 CPUs, 8G\n")
    assert "runs already" not in same.stderr
    assert "node1 runs already, with 4 CPUs and 8G" in other.stderr
    assert pids(cluster) == before


def test_a_new_cluster_gets_a_config_whose_every_line_works_uncommented(cluster):
    text, settings = re.subn(r"(?m)^# (?=\w+ = )", "", cluster.home.config.read_text())
    assert settings > 10
    assert load_config(cluster.write("dsec.toml", text)) == Config()


def test_status_and_down_without_a_cluster_make_no_files(new_terminal):
    terminal = new_terminal()
    assert "`dsec up` starts one" in terminal.refused("dsec status")
    assert pids(terminal) == {"dsecctld": None}
    assert "No running cluster" in terminal.output("dsec down")
    assert list(terminal.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("dsec up --nodes -1", "--nodes"),
        ("dsec up --cpus 0", "CPUs, not 0"),
        ("dsec up --cpus nan", "CPUs, not nan"),
        ("dsec up --mem lots", "'lots' is not a size"),
        ("dsec up --mem 1K", "at least 4M"),
        ("DSEC_HOME=/dev/null/home dsec up", "set DSEC_HOME to a folder that you can write"),
    ],
)
def test_up_refuses_bad_input_before_it_makes_anything(new_terminal, command, cause):
    terminal = new_terminal()
    assert cause in terminal.refused(command)
    assert list(terminal.folder.iterdir()) == []


def test_a_misspelt_setting_is_named_by_up_and_by_doctor(new_cluster):
    cluster = new_cluster(config="[limits]\narray_task = 5\n", start=False)
    assert "`array_task`" in cluster.refused("dsec up")
    assert cluster.leftovers() == []
    doctor = cluster.run("dsec doctor", check=False)
    assert doctor.returncode == 1
    assert re.match(r"invalid +config .*`array_task`", doctor.stdout)


def test_up_tells_of_the_tcp_url_and_of_settings_that_are_not_in_force(new_cluster):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    cluster = new_cluster(config=f'[controller]\nlisten = "{address}"\n', start=False)
    first = cluster.up()
    assert f"http://{address}" in first.stdout
    assert "not under [node]" in first.stderr
    assert "has changed" not in first.stderr
    cluster.run('echo >>"$DSEC_HOME/dsec.toml"')
    assert "has changed since dsecctld, node1 started" in cluster.up().stderr


def test_a_node_that_cannot_start_gives_its_reason_and_leaves_nothing_running(new_cluster):
    cluster = new_cluster(start=False)
    cluster.run(BREAK_NODE2)
    assert re.search("node2 did not start: .*sandboxes", cluster.refused("dsec up --nodes 2"))
    assert cluster.leftovers() == []


def test_a_failed_up_spares_what_ran_before(new_cluster):
    cluster = new_cluster()
    job, before = start_task(cluster), pids(cluster)
    cluster.run(BREAK_NODE2)
    assert "node2 did not start" in cluster.refused("dsec up --nodes 2")
    assert pids(cluster) == before
    cluster.write("release", "")
    assert [(t["state"], t["attempts"]) for t in cluster.wait(job)] == [("COMPLETED", 1)]


def test_several_ups_at_once_make_one_cluster_whose_nodes_split_the_machine(new_cluster):
    cluster = new_cluster(start=False)
    cluster.write("dsec/__init__.py", "raise SystemExit('a file of the user was imported')")
    racers = [cluster.start("dsec up --nodes 2") for _ in range(3)]
    first_lines = sorted(racer.communicate()[0].partition("\n")[0] for racer in racers)
    assert first_lines == ["Nothing to start."] * 2 + ["Started dsecctld, node1, node2."]
    ((cpus, memory_gib),) = set(sizes(cluster).values())
    assert cpus == max(1, len(os.sched_getaffinity(0)) // 2)
    assert 2 * memory_gib * GIB < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_a_bare_up_after_a_crash_restores_the_same_cluster(new_cluster):
    cluster = new_cluster(nodes=1, cpus=1.5, mem="2G")
    cluster.up("--nodes 2 --cpus 3")
    survivor = cluster.pid("node1")
    cluster.kill("dsecctld")
    cluster.kill("node2")
    assert pids(cluster) == {"dsecctld": None, "node1": survivor, "node2": None}

    assert cluster.up().stdout.startswith("Started dsecctld, node2.\n")

    assert cluster.pid("node1") == survivor
    assert sizes(cluster) == {"node1": (1.5, 2), "node2": (3, 2)}


@pytest.mark.kernel
def test_down_refuses_while_a_task_runs_and_keeps_the_queue_and_the_history(new_cluster):
    cluster = new_cluster()
    held, running = cluster.submit("--hold --wrap true"), start_task(cluster)
    assert "--force" in cluster.refused("dsec down")
    assert cluster.finish("--wrap true")["state"] == "COMPLETED"
    cluster.write("release", "")
    cluster.wait(running)
    daemons = pids(cluster).values()

    cluster.down()

    assert not any(map(is_alive, daemons))
    assert cluster.leftovers() == []
    assert not any(path.is_socket() for path in cluster.home.path.rglob("*"))
    cluster.up()
    assert cluster.states(held) + cluster.states(running) == ["PENDING", "COMPLETED"]


@pytest.mark.kernel
@pytest.mark.parametrize("dead", [[], ["dsecctld"], ["node1"], ["dsecctld", "node1"]], ids=str)
@pytest.mark.slow_but("['dsecctld', 'node1']")
def test_a_forced_down_leaves_nothing_and_the_task_runs_again(new_cluster, dead):
    cluster = new_cluster(config="controller.kill_wait_s = 0")
    job = start_task(cluster)
    for daemon in dead:
        cluster.kill(daemon)
    assert "--force" in cluster.refused("dsec down")
    # The sandbox lives, and what looks for leftovers can see it.
    assert any("release" in line or "/sh " in line for line in cluster.leftovers())

    cluster.down("--force")

    assert cluster.leftovers() == []
    assert "no cluster runs" in cluster.refused("dsec status")
    cluster.write("release", "")
    cluster.up()
    assert [(t["state"], t["attempts"]) for t in cluster.wait(job)] == [("COMPLETED", 2)]


@pytest.mark.kernel
def test_down_clears_up_after_an_idle_node_that_crashed_and_one_that_is_suspended(new_cluster):
    cluster = new_cluster(nodes=2)
    cluster.kill("node1")
    os.kill(cluster.pid("node2"), signal.SIGSTOP)
    cluster.down()
    assert cluster.leftovers() == []


@pytest.mark.kernel
def test_an_ordinary_user_runs_a_cluster_and_is_told_what_it_lacks(new_cluster, ordinary_user):
    cluster = new_cluster(user=ordinary_user, start=False)
    said = cluster.up().stdout
    (node,) = cluster.call(api.NODES, api.Nothing())
    assert [line.strip() for line in said.splitlines() if line.startswith(" ")] == node.lacks
    assert cluster.finish("--wrap 'id -u'")["stdout"] == f"{ordinary_user.uid}\n"
    assert cluster.finish("--image host --wrap 'id -u'")["stdout"] == "0\n"


def test_another_user_can_neither_stop_nor_start_the_cluster(cluster, new_terminal, other_user):
    stranger = new_terminal(cluster, other_user)
    for command in ("dsec down --force", "dsec up"):
        assert "belongs to uid 0" in stranger.refused(command)
    assert "another user's" in stranger.refused("dsec status")
    assert all(pids(cluster).values())


@pytest.mark.kernel
def test_under_systemd_a_node_has_a_delegated_cgroup_of_its_own(cluster):
    if not (Path("/run/systemd/system").exists() and Path("/sys/fs/cgroup/cpu.stat").exists()):
        pytest.skip("this host has no cgroup v2 under systemd")
    scope = re.match(r"0::(.*\.scope)", Path(f"/proc/{cluster.pid('node1')}/cgroup").read_text())[1]
    assert scope not in Path("/proc/self/cgroup").read_text()
    assert scope not in Path(f"/proc/{cluster.pid('dsecctld')}/cgroup").read_text()
    cgroups = recorded_cgroups(cluster.home)
    assert cgroups
    assert all(path.is_relative_to(f"/sys/fs/cgroup{scope}") for path in cgroups)


@pytest.mark.kernel
def test_doctor_passes_a_host_that_runs_sandboxes_with_or_without_a_cluster(cluster, new_terminal):
    terminal = new_terminal()
    alone, beside = terminal.json("dsec doctor --json"), cluster.output("dsec doctor")
    assert len(alone) > 2
    for finding in alone:
        assert re.search(rf"(?m)^{finding['verdict']} +{finding['topic']} ", beside)
    assert list(terminal.folder.iterdir()) == []
    assert cluster.finish("--wrap true")["state"] == "COMPLETED"


@pytest.mark.kernel
def test_a_local_cluster_is_private_and_leaves_nothing_even_after_an_error(new_terminal):
    terminal = new_terminal()
    seen = {}

    def train():
        with LocalCluster(cpus=2, memory="3G") as local:
            terminal.env["DSEC_URL"] = local.url
            terminal.run(f"dsub {UNTIL_RELEASED}")
            wait_until((terminal.folder / "started").exists, "the task to start")
            home = Home(Path(local.url.removeprefix("unix://")).parent)
            seen.update(home=home, cgroups=recorded_cgroups(home), mode=home.path.stat().st_mode)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train()

    assert seen["mode"] & 0o077 == 0
    assert not seen["home"].path.exists()
    assert leftovers(seen["home"], seen["cgroups"]) == []


def test_a_local_cluster_keeps_the_home_that_it_was_given(new_cluster):
    cluster = new_cluster(start=False)
    with LocalCluster(cpus=3, memory=2 * GIB, home=cluster.home.path) as local:
        assert local.url == cluster.url
        assert sizes(cluster) == {"node1": (3, 2)}
    assert cluster.home.database.exists()
    assert cluster.leftovers() == []
    with pytest.raises(DSecError, match="not running"):
        _ = local.url


def test_a_local_cluster_does_not_take_over_one_that_runs(cluster):
    with pytest.raises(Conflict, match="already"), LocalCluster(home=cluster.home.path):
        pass
    assert all(pids(cluster).values())


def test_a_local_cluster_that_cannot_start_removes_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.raises(InvalidRequest, match="0 to 64 nodes"), LocalCluster(nodes=65):
        pass
    assert list(tmp_path.iterdir()) == []
