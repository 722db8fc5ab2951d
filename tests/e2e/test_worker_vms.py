"""Nodes inside libvirt guests: what they run, what they can't reach, and what a crash costs."""

import os
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from benchmarks.harness.usage import with_descendants
from dsec import api
from libdsec import DSecClient, DSecContainerRunArgs
from tests.support.leftovers import is_alive
from tests.support.sites import new_site
from tests.support.waiting import scaled, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.machine,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(os.geteuid() != 0, reason="a worker VM takes CAP_SYS_ADMIN"),
]

PATIENCE_S = 400
START = "dsec vm worker start guest --cpus 1 --mem 1G --disk 2G"
TLS = '[controller]\nlisten = "127.0.0.1:0"\ntls_on_loopback = true\n'
SLOW_BOOT = f"[vm]\nboot_timeout_s = {min(scaled(PATIENCE_S), 3600)}\n"
# Stands for code that has become root in the guest. Only there is the store at this path.
AS_ROOT = """
[monitoring]
health_interval_s = 3
health_program = ["sh", "-c", '''
    cd /dsec-worker/store && [ -e script ] && mv script taken && sh taken >said.new 2>&1
    [ -e /dsec-worker/store/said.new ] && mv said.new said; true''']
"""
# Its first attempt never ends by itself.
TASK = "--image host --mem 64M --wrap 'uname -r; [ $DSEC_ATTEMPT != 1 ] || sleep infinity'"


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "page").write_text("from the host's loopback")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f'[services.lab]\nmirror = "http://127.0.0.1:{server.server_port}"\n' + (
            'env = { LAB = "{url}" }\n'
        )
        server.shutdown()


def worker(host):
    (found,) = host.json("dsec vm worker list --json")
    return found


def processes(host):
    """By pid, the program of each that is the worker's."""
    return {pid: os.readlink(f"/proc/{pid}/exe") for pid in with_descendants([worker(host)["pid"]])}


def node(cluster, name):
    return next(each for each in cluster.call(api.NODES, api.Nothing()) if each.name == name)


def run_as_root(cluster, script):
    (cluster.home.store / "script.new").write_text(script)
    (cluster.home.store / "script.new").rename(cluster.home.store / "script")


def start_in_guest(cluster):
    """A task that runs in the guest, and may run again on the host."""
    cluster.run("dctl drain node1")
    job = cluster.submit(TASK)
    wait_until(lambda: cluster.states(job) == ["RUNNING"], timeout_s=PATIENCE_S)
    cluster.run("dctl undrain node1")
    assert cluster.tasks(job)[0]["node"] == "guest"
    return job


def check_ran_again_on_host(cluster, job):
    (task,) = cluster.wait(job)
    assert (task["state"], task["node"], task["attempts"]) == ("COMPLETED", "node1", 2)
    assert cluster.log(task) == f"{os.uname().release}\n"


async def test_a_killed_or_crashed_worker_has_its_tasks_requeued_and_the_host_goes_on(
    new_cluster, mirror
):
    cluster = new_cluster(config=TLS + SLOW_BOOT + AS_ROOT + mirror)
    small = DSecContainerRunArgs(memory_limit_mb=64)
    async with DSecClient(cluster.url) as client:
        on_host = await (await client.run_container(small)).open_shell()
        await on_host.run("kept=yes")
        neighbour = cluster.submit("--wrap 'until [ -e go ]; do sleep 1; done'")
        cluster.wait_for_state(neighbour, "RUNNING")
        cluster.run(START, timeout_s=PATIENCE_S)
        assert "runs already" in cluster.output(START)
        assert "don't have those files" in cluster.refused("dsub -w guest --mem 64M --wrap true")

        # The guest builds a layer, loads it on demand, serves a client, and reaches a mirror.
        cluster.write("work/note", "layered\n")
        script = "uname -r; cat note; curl -sS $LAB/page"
        flags = "-w guest --mem 64M --workspace ./work --network lab"
        said = cluster.output(f"drun {flags} sh -c '{script}'", timeout_s=PATIENCE_S)
        kernel, *rest = said.splitlines()
        assert kernel != os.uname().release
        assert rest == ["layered", "from the host's loopback"]
        assert "layers-unpacked" not in node(cluster, "guest").features

        run_as_root(
            cluster,
            f"""id -u; mount -o remount,rw /; mount -o remount,rw /usr; exec 2>/dev/null
            for file in /etc/passwd /etc/shadow {cluster.home.token} ../../../token; do
                cat $file >/dev/null && echo read $file
            done
            for file in /new /etc/new /usr/new; do touch $file && echo made $file; done
            ln -s ../token link && echo linked; chmod 777 . && echo opened""",
        )
        wait_until((cluster.home.store / "said").exists, timeout_s=PATIENCE_S)
        said = (cluster.home.store / "said").read_text().splitlines()
        assert [line for line in said if "mount" not in line] == ["0", "read /etc/passwd"]

        job, held = start_in_guest(cluster), processes(cluster)
        assert "has 1 task" in cluster.refused("dsec vm worker stop guest")
        assert not node(cluster, "guest").state.startswith("drain")
        (qemu,) = (pid for pid, program in held.items() if "qemu-system" in program)
        assert Path(f"/proc/{qemu}").stat().st_uid != 0
        os.kill(qemu, signal.SIGKILL)
        check_ran_again_on_host(cluster, job)
        assert worker(cluster)["state"] == "stopped"
        assert not any(map(is_alive, held))

        cluster.run("dsec vm worker start guest", timeout_s=PATIENCE_S)
        assert worker(cluster)["memory_bytes"] == 1 << 30
        job = start_in_guest(cluster)
        run_as_root(cluster, '[ "$(uname -n)" = guest ] && echo c >/proc/sysrq-trigger')
        wait_until(lambda: worker(cluster)["state"] == "stopped", timeout_s=PATIENCE_S)
        assert "Kernel panic" in worker(cluster)["reason"]
        cluster.run("dsec vm worker stop guest")
        check_ran_again_on_host(cluster, job)
        assert cluster.json("dsec vm worker list --json") == []
        assert cluster.json("dsec enrolled --json") == []

        assert (await on_host.run("echo $kept")).stdout == "yes\n"
    cluster.write("go", "")
    assert [(task["state"], task["attempts"]) for task in cluster.wait(neighbour)] == [
        ("COMPLETED", 1)
    ]


def test_a_worker_on_another_host_joins_with_a_file_and_keeps_output_in_s3(s3):
    with new_site(s3.config()) as site:
        host, file = site.host(SLOW_BOOT), site.enrol("guest")
        assert "not for other" in host.refused(f"dsec vm worker start other --credentials {file}")
        host.run(f"{START} --credentials {file}", timeout_s=PATIENCE_S)
        job = site.head.submit("--image host --mem 64M --wrap 'seq 100000'")
        (task,) = site.head.wait(job, timeout_s=PATIENCE_S)
        assert site.head.log(task).split() == [str(n) for n in range(1, 100001)]

        assert "--force" in host.refused("dsec vm worker stop guest")
        assert "worker VM guest may have tasks" in host.refused("dsec down")
        held = processes(host)
        host.down("--force")
        assert not any(map(is_alive, held))
        host.run("dsec vm worker stop guest")
        assert [each["name"] for each in site.head.json("dsec enrolled --json")] == ["guest"]


def test_a_start_that_is_refused_or_fails_says_why_and_leaves_nothing(new_cluster):
    plain = new_cluster(start=False)
    assert "run `dsec up`" in plain.refused(START)
    plain.up("--nodes 0")
    assert "tls_on_loopback" in plain.refused(START)
    plain.home.config.write_text(TLS)
    assert "has changed since the controller started" in plain.refused(START)

    cluster = new_cluster(config=f"{TLS}[vm]\nboot_timeout_s = 1\n")
    cluster.run("dsec enrol taken")
    for arguments, words in {
        "../up": "no name",
        "node1": "choose another name",
        "taken": "another node is called",
        "guest --mem 100M": "--mem is from 512M",
        "guest --listen a,b": "not HOST or HOST:PORT",
        "guest --mem 512M": "boot_timeout_s",
    }.items():
        assert words in cluster.refused(f"dsec vm worker start {arguments}")
    assert "no worker VM" in cluster.refused("dsec vm worker stop guest")
    assert [each["name"] for each in cluster.json("dsec enrolled --json")] == ["taken"]
