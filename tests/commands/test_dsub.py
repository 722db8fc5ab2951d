"""dsub's own command line, as the controller then has it."""

import subprocess
import sys

import pytest

from dsec import api
from dsec.units import GIB


def held(cluster, arguments, **run_arguments):
    job = cluster.submit(f"--hold {arguments}", **run_arguments)
    return cluster.call(api.JOB, api.JobRef(job_id=job)).spec


def test_flags_end_at_the_script(cluster):
    cluster.write("job.sh", "true\n")
    spec = held(cluster, "--mem 2G job.sh --mem 3G --help -- 'a b'")
    assert (spec.memory_bytes, spec.args) == (2 * GIB, ("--mem", "3G", "--help", "--", "a b"))


def test_flags_are_read_as_sbatch_reads_them(cluster):
    cluster.write("job.sh", "true\n")
    spec = held(cluster, "--job x -c2 -N1 --comment --wait --no-requeue --nice job.sh")
    assert (spec.name, spec.cpu_millis, spec.comment) == ("x", 2000, "--wait")
    assert (spec.nice, spec.requeue) == (100, False)


def test_oversubscribe_is_a_flag_and_a_directive(cluster):
    assert held(cluster, "-s --wrap true").oversubscribe
    assert held(cluster, "", stdin="#SBATCH --oversubscribe\ntrue\n").oversubscribe
    assert not held(cluster, "--wrap true").oversubscribe


def test_the_last_of_two_opposite_switches_wins(cluster):
    assert held(cluster, "--requeue --no-requeue --requeue --wrap true").requeue
    assert not held(cluster, "--requeue --no-requeue --wrap true").requeue


def test_a_flag_that_is_not_given_leaves_its_directive_in_force(cluster):
    spec = held(cluster, "--label b=2", stdin="#DSUB --no-requeue --label a=1 --collect x\ntrue\n")
    assert (spec.requeue, spec.labels, spec.collect) == (False, {"a": "1", "b": "2"}, ("x",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-d afterok: --wrap true", "--dependency: a job's id is missing"),
        ("--licenses 1 --wrap true", "--licenses=1 is not supported by DSec"),
        ("--manifst rows.csv", "--manifest"),
        ("-Z", "-Z"),
        ("--pty --wrap true", "--pty"),
        ("--wrap", "--wrap needs a value"),
        ("--wrap echo hello", "a script or --wrap, not both"),
        ("--mem $'\\e[2J' --wrap true", "--mem: '\\x1b[2J' is not a size"),
        ("", "standard input is empty"),
        ("<&-", "give a script"),
    ],
)
def test_a_wrong_command_line_gets_a_short_error(new_terminal, arguments, message):
    error = new_terminal().refused(f"dsub {arguments}")
    assert error.startswith("dsub: ")
    assert message in error
    assert len(error.splitlines()) <= 2


def test_a_plain_submission_loads_nothing_slow():
    program = (
        "import sys, dsec.commands.dsub, libdsec.submission as s\n"
        "s.build_submission(wrap='true', array='0-32767')\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "click" in loaded
    assert not {"asyncio", "aiohttp", "tqdm", "tabulate", "csv", "hostlist"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (
            "--hint nomultithread --mail-type END --gres=none job.sh",
            "no meaning here: --hint, --mail-type",
        ),
        ("job.sh --array 0-1", "--array follows the script's name"),
        ("-a 0-1 -o all-%A.out job.sh", "--output has no %a or %j"),
        ("late.sh", "line 2: this #SBATCH line is ignored"),
        ("-a 0-1 -o %3a.out -e /dev/null job.sh --output x --time 3", None),
        ("-a 0-1 -o all.out --open-mode append job.sh", None),
    ],
)
def test_what_will_not_do_as_it_seems_gets_a_warning(cluster, arguments, warning):
    cluster.write("job.sh", '[ "$3" = --time ]\n')
    cluster.write("late.sh", "true\n#SBATCH -J x\n#SBATCH -c 2\n")
    *warnings, _ = cluster.run(f"dsub --test-only {arguments}").stderr.splitlines()
    assert [warning in line for line in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("command", ["dsub --wrap true", "drun true"])
def test_a_task_is_told_that_it_cannot_reach_the_cluster(new_terminal, command):
    terminal = new_terminal()
    assert "tasks can't reach the cluster" in terminal.refused(f"DSEC_ATTEMPT=1 {command}")
    assert "inside a task" not in terminal.refused(command)
