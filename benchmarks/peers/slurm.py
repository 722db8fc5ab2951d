"""No-op tasks under a private Slurm, tuned for them, with no isolation. `enclosure` runs this."""

import getpass
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness.packages import SYSTEM_PATH
from benchmarks.harness.timing import CPU_COUNT, Stopwatch, run, wait_until

# Slurm refills its slots about once a second, so with one slot a core it runs about one task a
# second on each. Declaring far more than there are makes it CPU-bound, which is its best.
SLOTS = 64 * CPU_COUNT

CONFIG = """\
ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock
# Without this, Slurm's look-ups fail on a host that has loopback alone.
CommunicationParameters=EnableIPv6
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldDebug=error
SlurmdDebug=error
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/ended
JobAcctGatherType=jobacct_gather/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,default_queue_depth={slots}
SlurmdParameters=config_overrides
MaxArraySize={max_jobs}
MaxJobCount={max_jobs}
"""
SITE = """\
SelectTypeParameters=CR_CPU
NodeName=localhost NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def start(
    folder: Path,
    task_count: int,
    site: str = SITE,
    before_controller: Callable[[], None] = lambda: None,
) -> None:
    """The daemons end with the enclosure."""
    config = folder / "slurm.conf"
    config.write_text(
        (CONFIG + site).format(
            folder=folder, user=getpass.getuser(), slots=SLOTS, max_jobs=task_count + 10_000
        )
    )
    os.environ.update(SLURM_CONF=str(config), PATH=SYSTEM_PATH)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    daemons: list[subprocess.Popen[bytes]] = []

    def launch(*argv: str) -> None:
        daemons.append(subprocess.Popen(argv, cwd=folder, stdout=sys.stderr))

    def all_alive() -> bool:
        if ended := [daemon.args for daemon in daemons if daemon.poll() is not None]:
            sys.exit(f"{ended[0]!r} ended")
        return True

    def node_is_idle() -> bool:
        sinfo = subprocess.run(["sinfo", "-ho", "%t"], capture_output=True, check=False)
        return sinfo.stdout.strip() == b"idle"

    # --force, since munged wants a socket that every user can reach.
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    launch("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
    wait_until(lambda: all_alive() and (folder / "munge.sock").exists(), "munged")
    before_controller()
    launch("slurmctld", "-D")
    launch("slurmd", "-D")
    wait_until(lambda: all_alive() and node_is_idle(), "Slurm's node", interval_s=0.1)


def sweep(folder: Path, task_count: int) -> float:
    """Until the last task is in Slurm's log: `sbatch --wait` polls, and may be 32 s late."""
    with (folder / "ended").open("rb") as log, Stopwatch() as watch:
        run(["sbatch", f"--array=1-{task_count}", "-o", os.devnull, "--wrap", "true"], cwd=folder)
        records = bytearray()

        def all_ended() -> bool:
            records.extend(log.read())
            return records.count(b"\n") >= task_count

        wait_until(all_ended, "Slurm's tasks", interval_s=0.05)
    if (completed := records.count(b"JobState=COMPLETED")) != task_count:
        sys.exit(f"only {completed} of Slurm's {task_count} tasks completed")
    return watch.seconds


def main(folder: Path, task_count: int) -> None:
    start(folder, task_count)
    print(sweep(folder, task_count))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
