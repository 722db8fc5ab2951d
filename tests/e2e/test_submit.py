"""From `dsub` to what a task sees, on a real cluster."""

import hashlib
import json
import os
import pty
import re
import signal
import termios
from contextlib import suppress

import pytest

from dsec import api
from dsec.units import MIB

# A task that runs until the test lets it end.
GATED = "--wrap 'until [ -e open ]; do sleep 0.05; done'"


def queue(cluster):
    return cluster.call(api.QUEUE, api.TaskFilter())


def on_a_terminal(cluster, command, size=(24, 100)):
    """The process, and the screen that it writes to."""
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, size)
    process = cluster.start(command, stdout=device, stderr=device)
    os.close(device)
    return process, open(screen, "rb", buffering=0)


def read_screen(screen, until=None):
    shown = b""
    with suppress(OSError):  # A terminal ends with EIO.
        while not (until and until in shown) and (chunk := screen.read(4096)):
            shown += chunk
    return shown.decode(errors="replace")


def test_the_plain_answer_is_sbatchs(cluster):
    done = cluster.run("dsub --wrap 'echo hello'")
    job = int(re.fullmatch(r"Submitted batch job (\d+)\n", done.stdout)[1])
    assert done.stderr == ""
    cluster.wait(job)
    assert (cluster.folder / f"dsec-{job}.out").read_text() == "hello\n"


@pytest.mark.parametrize(("flags", "kind"), [("", "a host job"), ("--image host", "a sealed job")])
def test_a_terminal_is_told_the_kind_of_job(cluster, flags, kind):
    _, screen = on_a_terminal(cluster, f"dsub --hold {flags} --wrap true")
    with screen:
        assert kind in read_screen(screen)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_runs_like_the_clean_one(cluster, encoding):
    text = '#!/bin/bash\r\n#SBATCH -J win\r\necho "é $SLURM_JOB_NAME ${BASH_VERSION:+bash}"\r\n'
    cluster.write("job.sh", text.encode(encoding))
    assert cluster.finish("job.sh")["stdout"] == "é win bash\n"


def test_a_script_with_no_first_line_runs_under_sh(cluster):
    task = cluster.finish("- 'a b' c", stdin='readlink /proc/$$/exe; echo "$1|$2"\n')
    assert task["stdout"] == f"{os.path.realpath('/bin/sh')}\na b|c\n"


def test_the_script_is_copied_at_submission(cluster):
    script = cluster.write("job.sh", "echo first\n")
    job = cluster.submit("--hold job.sh")
    script.write_text("echo second\n")
    cluster.run(f"dctl release {job}")
    assert cluster.log(*cluster.wait(job)) == "first\n"


def test_a_usual_slurm_script_runs_unchanged(cluster, new_terminal):
    home = new_terminal()
    home.write("data/input.txt", "42\n")
    home.write("conda.sh", 'conda() { export CONDA_DEFAULT_ENV="$2"; }\n')
    cluster.write(
        "job.sh",
        "#!/bin/bash\n"
        "#SBATCH -N1 -n1 -c 2\n"
        "#SBATCH --mem-per-cpu=100M --time=00:10:00\n"
        "#SBATCH --mail-type=END --partition=main --qos=normal  # as on the old cluster\n"
        "#SBATCH --output=%x.log\n"
        "source ~/conda.sh && conda activate lab\n"
        'cd "$SLURM_SUBMIT_DIR"\n'
        "srun cp ~/data/input.txt copy.txt\n"
        'echo "$CONDA_DEFAULT_ENV $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"\n',
    )
    done = cluster.run("dsub --wait job.sh", env={"HOME": str(home.folder)})
    assert done.stderr.count("warning") == 1
    assert "--mail-type" in done.stderr
    assert (cluster.folder / "job.sh.log").read_text() == "lab 2 200\n"
    assert (cluster.folder / "copy.txt").read_text() == "42\n"


def test_a_directive_that_changes_the_run_queues_nothing(cluster):
    error = cluster.refused("dsub --hold", stdin="#!/bin/sh\n#SBATCH --nodes=4\ntrue\n")
    assert error.startswith("dsub: standard input line 2: --nodes: 4 is not supported")
    assert not queue(cluster)


@pytest.mark.parametrize(("flags", "largest"), [("--mem 9G", "8G"), ("-c 64", "4")])
def test_a_request_that_no_node_could_meet_is_refused_at_once(cluster, flags, largest):
    assert re.search(rf"\b{largest}\b", cluster.refused(f"dsub {flags} --wrap true"))
    assert not queue(cluster)


def test_test_only_checks_and_queues_nothing(cluster):
    done = cluster.run("dsub --test-only --hold -a 0-9 --wrap true")
    assert (done.stdout, "a host job of 10 tasks" in done.stderr) == ("", True)
    assert "8G" in cluster.refused("dsub --test-only --mem 9G --wrap true")
    assert not queue(cluster)


@pytest.mark.parametrize("kind", ["--host-job", "--image host"])
def test_output_folders_are_made(cluster, kind):
    command = "echo out $DSEC_ARRAY_TASK_ID; echo err >&2"
    job = cluster.submit(f"{kind} -a 1-5:4 -o logs/%A/%3a.out -e 5%%/%j --wrap '{command}'")
    cluster.wait(job)
    written = {path.name: path.read_text() for path in cluster.folder.glob(f"logs/{job}/*")}
    assert written == {"001.out": "out 1\n", "005.out": "out 5\n"}
    assert (cluster.folder / f"5%/{job}_5").read_text() == "err\n"


def test_output_goes_through_the_submitters_own_symlinks_and_may_append(cluster):
    log = cluster.write("100%j/log", "before\n")
    (cluster.folder / "link").symlink_to("100%j")
    cluster.finish("-o link/log --open-mode append --wrap 'echo after'")
    assert log.read_text() == "before\nafter\n"


def test_only_a_host_job_gets_the_submitters_variables(cluster):
    show = "--wrap 'echo \"$SECRET|$NAMED|$SLURM_ARRAY_TASK_ID\"'"
    env = {"SECRET": "s", "NAMED": "n", "SLURM_ARRAY_TASK_ID": "stale"}
    assert cluster.finish(show, env=env)["stdout"] == "s|n|\n"
    assert cluster.finish(f"--image host --export ALL,NAMED {show}", env=env)["stdout"] == "|n|\n"


def test_a_task_has_the_variables_that_the_manual_lists(cluster):
    job = cluster.submit("--image host -J vars -a 2-6:4 --mem 64M --wrap env")
    task = cluster.wait(job)[1]
    env = dict(line.split("=", 1) for line in cluster.log(task).splitlines())
    expected = {
        "JOB_ID": f"{job}_6",
        "JOB_NAME": "vars",
        "JOB_USER": task["user"],
        "ARRAY_JOB_ID": str(job),
        "ARRAY_TASK_ID": "6",
        "ARRAY_TASK_COUNT": "2",
        "ARRAY_TASK_MIN": "2",
        "ARRAY_TASK_MAX": "6",
        "ARRAY_TASK_STEP": "4",
        "CPUS_PER_TASK": "1",
        "MEM_PER_NODE": "64",
        "NODELIST": task["node"],
        "NTASKS": "1",
        "PROCID": "0",
    }
    for prefix in ("DSEC_", "SLURM_"):
        assert {name: env.get(prefix + name) for name in expected} == expected
    assert env["DSEC_ATTEMPT"] == "1"


def test_a_sealed_job_reads_its_bind_from_its_own_folder(cluster):
    cluster.write("data/a.txt", "bound\n")
    task = cluster.finish("--image host --bind data:/data:ro -D /data --wrap 'cat a.txt; touch b'")
    assert (task["stdout"], task["state"]) == ("bound\n", "FAILED")


def test_a_spreadsheets_manifest_gives_the_same_tasks_as_the_clean_one(cluster):
    text = 'Sweep of May;\r\n;\r\nid;code\r\n1;"a\nb"\r\n\r\n2;é\r\n'
    cluster.write("rows.csv", text.encode("utf-16"))
    job = cluster.submit("""--manifest rows.csv --wrap 'cp "$DSEC_INPUT" "$DSEC_RESULT"'""")
    results = [task["result"] for task in cluster.wait(job)]
    assert results == [{"id": "1", "code": "a\nb"}, {"id": "2", "code": "é"}]


def test_one_bad_row_queues_nothing(cluster):
    cluster.write("rows.csv", "a,b\n" + "1,2\n" * 10 + "1\n")
    error = cluster.refused("dsub --hold --manifest rows.csv --wrap true")
    assert error == "dsub: rows.csv line 12: 1 field, but the header has 2\n"
    assert not queue(cluster)


def test_a_row_reaches_its_task_unchanged(cluster):
    texts = ["$(touch x) `touch x` '\" {text} %j \\n \0", 'é"\r\n' * MIB, 10**40 + 1]
    cluster.write("rows.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    job = cluster.submit("--manifest rows.jsonl --input text:/in --wrap 'sha256sum </in; ls x'")
    for text, task in zip(texts, cluster.wait(job), strict=True):
        assert cluster.log(task) == f"{hashlib.sha256(str(text).encode()).hexdigest()}  -\n"


def test_each_row_may_set_its_own_limits(cluster):
    cluster.write("rows.csv", "mem,limit,nap\n32M,1s,60\n64M,10,0\n")
    command = "echo $DSEC_MEM_PER_NODE; sleep $(cat nap)"
    flags = "--manifest rows.csv --mem {mem} --time {limit} --input nap:nap"
    tasks = cluster.wait(cluster.submit(f"{flags} --wrap '{command}'"))
    assert [(cluster.log(task), task["state"]) for task in tasks] == [
        ("32\n", "TIMEOUT"),
        ("64\n", "COMPLETED"),
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "summary"),
    [
        ("-a 0-2 --wrap true", 0, "3 COMPLETED"),
        ("-a 0,3,7 --wrap 'exit $SLURM_ARRAY_TASK_ID'", 7, "1 COMPLETED, 2 FAILED"),
        ("--wrap 'exit 137'", 137, "1 FAILED"),
        ("--wrap 'kill -KILL $$'", 1, "1 FAILED"),
        ("-a 0,3 --wrap '[ $SLURM_ARRAY_TASK_ID = 3 ] && exit 3; kill $$'", 3, "2 FAILED"),
        ("-t 1s --wrap 'sleep 60'", 1, "1 TIMEOUT"),
    ],
)
def test_wait_ends_with_a_summary_and_sbatchs_status(cluster, arguments, status, summary):
    done = cluster.run(f"dsub --wait --parsable {arguments}", check=False)
    assert done.returncode == status
    assert re.match(rf"Job {int(done.stdout)} ended after [\d:]+: {summary}\n", done.stderr)


def test_wait_fails_for_a_job_that_is_cancelled_before_it_starts(cluster):
    waiter = cluster.start("dsub --wait --parsable --hold --wrap true")
    cluster.run(f"dcancel {int(waiter.stdout.readline())}")
    assert "1 CANCELLED" in waiter.communicate()[1]
    assert waiter.returncode == 1


@pytest.mark.parametrize("size", [(24, 100), (0, 0)], ids=["sized", "of no size"])
def test_wait_draws_a_bar_on_a_terminal(cluster, size):
    command = "[ $DSEC_ARRAY_TASK_ID = 0 ] || until [ -e open ]; do sleep 0.05; done"
    waiter, screen = on_a_terminal(cluster, f"dsub --wait -a 0-1 --wrap '{command}'", size)
    with screen:
        assert "50%" in read_screen(screen, until=b"1/2")
        cluster.write("open", "")
        assert "2 COMPLETED" in read_screen(screen)
    assert waiter.wait() == 0


def test_ctrl_c_leaves_the_job_and_says_how_to_cancel_it(cluster):
    waiter = cluster.start(f"exec dsub --wait --parsable {GATED}")
    job = int(waiter.stdout.readline())
    waiter.send_signal(signal.SIGINT)
    assert waiter.communicate()[1] == f"dsub: job {job} goes on; to cancel it, run: dcancel {job}\n"
    assert waiter.returncode == 130
    cluster.write("open", "")
    assert cluster.wait(job)[0]["state"] == "COMPLETED"


def test_wait_outlasts_a_restart_of_the_controller(new_cluster):
    cluster = new_cluster()
    waiter = cluster.start(f"dsub --wait --parsable {GATED}")
    cluster.wait_for_state(int(waiter.stdout.readline()), "RUNNING")
    cluster.kill("dsecctld")
    cluster.write("open", "")
    cluster.up()
    assert "1 COMPLETED" in waiter.communicate()[1]
    assert waiter.returncode == 0


def test_the_warning_signal_comes_before_the_time_limit(cluster):
    script = "#DSUB --time 60s --signal B:USR1@59\ntrap 'echo saved; exit' USR1\nsleep 60 & wait\n"
    assert cluster.finish("", stdin=script)["stdout"] == "saved\n"


def test_oversubscribed_tasks_share_what_a_reservation_would_keep_to_itself(cluster):
    job = cluster.submit("-s -a 0-5 -c 4 --mem 4G --wrap 'sleep 600'")
    cluster.wait_for_state(job, "RUNNING")
    assert cluster.finish("-c 4 --wrap true")["state"] == "COMPLETED"
