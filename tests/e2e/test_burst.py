"""Pools of real nodes, which join by TLS: started by a site's commands, and as jobs of a Slurm."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.harness.packages import need_programs
from benchmarks.harness.ports import free_ports
from benchmarks.peers import slurm
from benchmarks.sweep import SLURM_PROGRAMS
from dsec import api
from dsec.home import Home
from tests.support import leftovers
from tests.support.accounts import Account, current_account, public_bin
from tests.support.clusters import private_cluster, public_folder
from tests.support.waiting import wait_until

POOL = """
[controller]
listen = "127.0.0.1:{port}"
tls_on_loopback = true
[burst.extra]
bin_folder = "{bin}"
nodes = "extra[1-2]"
cpus = 2
memory_bytes = "2G"
scratch_folder = "{folder}/scratch"
flags = ["--listen", "127.0.0.1:0"]
grow_above = 1
grow_after_s = 0
shrink_after_s = 1
poll_s = 0.5
"""
BY_COMMANDS = """
start = ["sh", "{folder}/start"]
stop = ["sh", "-c", "cd {folder}; ! [ -e $DSEC_LAUNCH_ID ] || flock $DSEC_LAUNCH_ID true"]
"""
# The machine is a process, which holds its file. It ends by itself once it is revoked.
START = """
cd "$(dirname "$0")"
cat >$DSEC_LAUNCH_ID
flock $DSEC_LAUNCH_ID {within} sh $DSEC_LAUNCH_ID >>out 2>&1 &
"""
BY_SLURM = 'sbatch = ["--time=60"]\noutput_folder = "{folder}/output"\n'
SLURM_SITE = """\
SelectTypeParameters=CR_CPU_Memory
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=all Nodes=localhost Default=YES State=UP
"""
# Slurm listens on every address, and its daemons end with the pid namespace.
APART = "unshare --net --uts --pid --fork --kill-child --mount-proc"
UNTIL_GO = "until [ -e /go ]; do sleep 0.1; done; echo $SLURMD_NODENAME"


@contextmanager
def bursting(provider, within="", user=None, **variables):
    user = user or current_account()
    with public_folder(user) as folder:
        (scratch := folder / "scratch").mkdir(0o755)
        os.chown(scratch, user.uid, user.gid)
        (folder / "start").write_text(START.format(within=within))
        config = (POOL + provider).format(folder=folder, port=free_ports(1)[0], bin=user.commands)
        with private_cluster(user, config) as head:
            head.scratch, head.env = scratch, head.env | variables
            head.up("--nodes 0")
            yield head
        wait_until(lambda: not any(scratch.iterdir()), "the nodes to remove their files")


def nodes(head):
    return {node.name: node for node in head.call(api.NODES, api.Nothing())}


def wait_until_given_back(head, homes=()):
    wait_until(lambda: all("when it is needed" in n.reason for n in nodes(head).values()))
    wait_until(lambda: not any(head.scratch.iterdir()), "the nodes to remove their files")
    assert head.call(api.ENROLMENTS, api.Nothing()) == []
    for home, cgroups in homes:
        wait_until(lambda: not leftovers.leftovers(home, cgroups), "nothing to be left")  # noqa: B023


def homes_of(head):
    return [(home, leftovers.recorded_cgroups(home)) for home in map(Home, head.scratch.iterdir())]


def let_go(head, job):
    for task in head.tasks(job):
        head.run(f"dexec {task['id']} -- touch /go", check=False)  # It may end under the command.
    return head.wait(job)


@pytest.mark.slow
def test_a_sites_commands_grow_a_cluster_from_nothing_through_a_kill_of_the_controller():
    with bursting(BY_COMMANDS) as head:
        head.write("work/note", "from the store\n")
        job = head.submit(f"--workspace work -a 1-4 --wrap '{UNTIL_GO}; cat note'")
        head.wait_for_state(job, "RUNNING")
        homes = homes_of(head)
        head.kill("dsecctld")
        head.up()
        tasks = let_go(head, job)
        assert {(task["state"], task["attempts"]) for task in tasks} == {("COMPLETED", 1)}
        wait_until_given_back(head, homes)
        assert sorted(head.log(task) for task in tasks) == [
            f"extra{number}\nfrom the store\n" for number in (1, 1, 2, 2)
        ]
        assert len(homes) == len(list(head.scratch.parent.glob("dsec-extra*"))) == 2


@pytest.mark.slow
def test_a_node_that_does_not_reach_the_store_gets_no_task():
    # In its own mounts, the node has an empty folder where the cluster has its store.
    need_programs({"bwrap": "bubblewrap"})
    with bursting(BY_COMMANDS, "bwrap --dev-bind / / --tmpfs $DSEC_HOME/store") as head:
        job = head.submit("--image host --wrap true")
        out = head.scratch.parent / "out"
        wait_until(lambda: out.exists() and "needs the cluster's store" in out.read_text())
        assert [(task["state"], task["attempts"]) for task in head.tasks(job)] == [("PENDING", 0)]


@pytest.mark.slow
def test_a_node_whose_controller_is_gone_for_good_ends_by_itself():
    with bursting(BY_COMMANDS + "orphan_s = 2") as head:
        head.wait_for_state(head.submit("--image host --wrap 'sleep 600'"), "RUNNING")
        ((home, cgroups),) = homes_of(head)
        head.kill("dsecctld")
        wait_until(lambda: not (home.path.exists() or leftovers.leftovers(home, cgroups)))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_on_slurm_a_burst_starts_nodes_runs_tasks_on_them_and_gives_them_back(new_terminal):
    if os.geteuid():
        pytest.skip("namespaces in which both Slurm and sandboxes run take CAP_SYS_ADMIN")
    need_programs(SLURM_PROGRAMS | {"ip": "iproute2"})
    code = f"import runpy; runpy.run_path({__file__!r})['_on_slurm']()"
    new_terminal().run(
        f'{APART} sh -c \'hostname localhost; ip link set lo up; "$0" -c "$1"; exit $?\''
        f' {sys.executable} "{code}"',
        env={"PYTHONPATH": str(Path(__file__).parents[2])},
        timeout_s=360,
    )


def _on_slurm():
    """Slurm is root's, and DSec an ordinary user's."""
    slurm.start(Path.cwd(), 0, SLURM_SITE)
    (spare := Path("commands").absolute()).mkdir()
    user = Account.named("nobody", public_bin(spare))
    with bursting(BY_SLURM, user=user, SLURM_CONF=os.environ["SLURM_CONF"]) as head:

        def scontrol(words):
            subprocess.run(["scontrol", *words.split()], check=True)

        def slurm_jobs():
            return sorted(head.output("squeue -h -o '%j %i' -t PD,R").splitlines())

        def id_of(node):
            return next(line.split()[1] for line in slurm_jobs() if f"-{node}-" in line)

        assert slurm_jobs() == []

        job = head.submit(f"--image host -a 1-4 --wrap '{UNTIL_GO}'")
        head.wait_for_state(job, "RUNNING")
        jobs, homes = slurm_jobs(), homes_of(head)
        assert len(jobs) == 2
        head.kill("dsecctld")
        head.up()
        wait_until(lambda: {node.state for node in nodes(head).values()} == {"allocated"})
        assert slurm_jobs() == jobs

        # Slurm takes one back, and its tasks run again on a new one.
        head.run(f"scancel {id_of('extra1')}")
        wait_until(lambda: sorted(task["attempts"] for task in head.tasks(job)) == [1, 1, 2, 2])
        head.wait_for_state(job, "RUNNING")
        homes += homes_of(head)

        # The other nears its time limit, and so drains.
        scontrol(f"update job={id_of('extra2')} timelimit=1")
        wait_until(lambda: nodes(head)["extra2"].state == "draining")
        tasks = let_go(head, job)
        assert sorted(map(head.log, tasks)) == ["extra1\n"] * 2 + ["extra2\n"] * 2
        assert {task["state"] for task in tasks} == {"COMPLETED"}
        wait_until_given_back(head, homes)
        assert slurm_jobs() == []

        # One that waits in Slurm's queue is withdrawn when its task is.
        scontrol("update partition=all state=down")
        job = head.submit("--wrap hostname")
        wait_until(lambda: "Slurm's queue (PartitionDown)" in nodes(head)["extra1"].reason)
        head.run(f"dcancel {job}")
        wait_until(lambda: slurm_jobs() == [])

        # A host job runs there too, and `dsec down` leaves no job in Slurm.
        scontrol("update partition=all state=up")
        head.wait_for_state(job := head.submit("--wrap 'touch made; sleep 600'"), "RUNNING")
        wait_until((head.folder / "made").exists)
        head.down("--force")
        assert slurm_jobs() == []
