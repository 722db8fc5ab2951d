import os

import pytest

from tests.support.waiting import TIME_SCALE, wait_until

PROBE = """#!/bin/sh
for folder in "$HOME" ../shared ../other; do touch "$folder/$1" 2>/dev/null; done
readlink /proc/self/ns/net >"$1.net"
"""
# Real-time signals queue, and the lowest comes first. So it counts each 40 that came before a 41.
COUNTING_STEP = """
import signal, threading
signal.pthread_sigmask(signal.SIG_BLOCK, {40, 41})
for _ in range(3):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
open("ready", "w").close()
count = 0
while signal.sigwait({40, 41}) == 40:
    count += 1
print("step", count)
"""
TRAPPING_SCRIPT = """#!/bin/bash
trap 'echo script' 40
trap : 41
srun python3 step.py &
while ! wait; do :; done
"""


@pytest.fixture
def slurm(cluster, with_slurms_names):
    return with_slurms_names(cluster)


def test_only_their_host_jobs_get_home_shared_paths_and_network(new_cluster, with_slurms_names):
    cluster = new_cluster(config="", start=False)
    cluster.home.config.write_text(f'[slurm]\nshared_paths = ["{cluster.folder}/shared", "/gone"]')
    cluster.up()
    with_slurms_names(cluster).run("mkdir shared other")
    cluster.write("work/probe", PROBE, 0o755)

    cluster.run("sbatch -W probe sbatch && srun ./probe srun && dsub -W probe dsub", cwd="work")
    cluster.run("sbatch -W --network none probe offline", cwd="work")
    sealed = int(cluster.output("sbatch --parsable -H --image host probe", cwd="work"))

    for folder, names in {"home": 3, "shared": 3, "other": 0}.items():
        assert sorted(os.listdir(cluster.folder / folder)) == ["offline", "sbatch", "srun"][:names]
    own = os.readlink("/proc/self/ns/net")
    nets = (cluster.folder / "work").glob("*.net")
    assert {path.stem for path in nets if path.read_text().strip() == own} == {"sbatch", "srun"}
    spec = cluster.json(f"dctl show {sealed} --json")["spec"]
    assert (spec.get("binds") or [], spec.get("network", "none")) == ([], "none")


def test_an_array_is_listed_and_cancelled_beside_an_unknown_id(slurm):
    job = int(slurm.output("sbatch --parsable -H -J $'a\\e[2J' -a 0-6:2%2 --wrap true"))
    assert slurm.output(f"squeue -h --job={job} -o '%i %T %j'") == (
        f"{job}_[0,2,4,6%2] PENDING a\\x1b[2J\n"
    )

    assert "no job 99999999" in slurm.run(f"scancel 99999999 {job}_0 {job}_2").stderr

    assert slurm.output(f"sacct -nP -j 99999999 -j {job} -o jobid,state").splitlines() == [
        f"{job}_[0,2%2]|CANCELLED by {os.getuid()}",
        f"{job}_[4,6%2]|PENDING",
    ]
    # A filter that can match nothing must not turn into no filter.
    slurm.run(f"scancel -t COMPLETING {job}")
    assert f"JobId={job}_4 ArrayJobId={job} ArrayTaskId=4" in slurm.output(
        f"scontrol show job {job}_4"
    )
    assert slurm.states(f"{job}_4") == ["PENDING"]


def test_a_step_writes_its_own_files_whichever_srun_it_finds(slurm):
    line = "PATH=$(dirname $SRUN):$PATH; srun -u -o %x-%t.out sh -c 'echo out; echo err >&2'"
    slurm.write("work/job.sh", line)
    slurm.run("SRUN=$(command -v srun) sbatch -W -J named job.sh", cwd="work")
    assert (slurm.folder / "work/named-0.out").read_text() == "out\nerr\n"


@pytest.mark.parametrize(
    ("flag", "said"), [("", ["step 1"]), ("-b", ["script", "step 0"]), ("-f", ["script", "step 1"])]
)
def test_a_signal_reaches_whom_it_would_in_slurm_and_each_once(slurm, flag, said):
    slurm.write("work/step.py", COUNTING_STEP)
    job = int(slurm.output("sbatch --parsable -o out", stdin=TRAPPING_SCRIPT, cwd="work"))
    wait_until((slurm.folder / "work/ready").exists)
    slurm.run(f"scancel {flag} -s 40 {job} && scancel -f -s 41 {job}")
    assert slurm.wait(job)[0]["state"] == "COMPLETED"
    assert sorted((slurm.folder / "work/out").read_text().splitlines()) == said


def test_a_warning_spares_the_script_and_reaches_its_step_or_a_foreground_command(slurm):
    flags = f"-t {600 + 2 * TIME_SCALE}s --signal USR1@600"
    slurm.write("work/step", "#!/bin/sh\ntrap 'echo saved; exit 0' USR1; sleep 600 & wait", 0o755)
    slurm.run(f"sbatch -W -o out {flags} --wrap 'srun ./step; echo went on'", cwd="work")
    assert (slurm.folder / "work/out").read_text().endswith("saved\nwent on\n")
    assert slurm.output(f"srun {flags} ./step", cwd="work") == "saved\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [("squeue -o %!", "not a field"), ("srun -n 2 true", "array"), ("sinfo -t odd", "not a state")],
)
def test_what_is_lacking_is_refused_by_name(slurm, line, cause):
    assert cause in slurm.refused(line)


def test_they_work_for_a_user_who_does_not_own_the_install(rootless_cluster, with_slurms_names):
    assert with_slurms_names(rootless_cluster).output("srun echo ran", cwd="work") == "ran\n"
