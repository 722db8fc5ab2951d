"""What goes into a batch task and what comes out of it, whatever the task does."""

from datetime import datetime, timedelta
from itertools import pairwise

import pytest

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("ln -s /etc/passwd $DSEC_RESULT", "is not a regular file"),
        ("mkfifo $DSEC_RESULT", "is not a regular file"),
        ("mkdir $DSEC_RESULT", "is not a regular file"),
        ("[ $(hostname) = sandbox ] && mv /run /moved && touch /run", "is not a regular file"),
        ("echo 'pass' > $DSEC_RESULT", "is not one JSON value"),
        ("echo '1 2' > $DSEC_RESULT", "is not one JSON value"),
        ("echo NaN > $DSEC_RESULT", "is not one JSON value"),
        (r"printf '\042\377\042' > $DSEC_RESULT", "is not one JSON value"),
        ("head -c 2000000 /dev/zero > $DSEC_RESULT", "over the limit of 1M"),
        ('python3 -c \'print(200 * "[" + 200 * "]")\' > $DSEC_RESULT', "100 levels"),
    ],
)
def test_a_bad_result_fails_the_task_and_says_why(cluster, script, reason):
    task = cluster.finish("--image host", stdin=script)
    assert (task["state"], task["result"], task["exit_code"]) == ("FAILED", None, 0)
    assert reason in task["reason"]


def test_a_failed_task_keeps_its_result(cluster):
    task = cluster.finish("--image host", stdin="""echo '{"a": [1]}' > $DSEC_RESULT; exit 3""")
    assert (task["state"], task["exit_code"], task["result"]) == ("FAILED", 3, {"a": [1]})


def test_a_missing_interpreter_is_named(cluster):
    task = cluster.finish("--image host", stdin="#!/no/such/python\n")
    assert (task["state"], task["exit_code"]) == ("FAILED", 127)
    assert "its interpreter /no/such/python is not in the sandbox" in task["stderr"]


def test_one_file_gets_both_streams_in_the_order_written(cluster):
    task = cluster.finish("-o both", stdin="for i in $(seq 500); do echo o$i; echo e$i >&2; done")
    lines = [f"{stream}{i}" for i in range(1, 501) for stream in "oe"]
    assert (cluster.folder / "both").read_text().split() == lines
    assert task["stderr"].split() == lines[1::2]


def test_file_names_take_slurms_patterns(cluster):
    job = cluster.submit("-a 7 -J ../up -o '%x/%A-%3a-%j-%N-%%.out' -e %u.err --wrap 'ls /none'")
    cluster.wait(job)
    assert (cluster.folder / f".._up/{job}-007-{job}_7-node1-%.out").read_text() == ""
    assert "/none" in (cluster.folder / f"{cluster.account.name}.err").read_text()


@pytest.mark.parametrize(
    ("swap", "cause"),
    [
        ("ln -s {outside}/1.out logs/1.out", "symlink"),
        ("mv logs old; ln -s {outside} logs", "symlink"),
        ("mkfifo logs/1.out", "not a regular file"),
    ],
)
def test_a_task_cannot_redirect_the_next_ones_output(cluster, new_terminal, swap, cause):
    victim = new_terminal().write("1.out", "precious")
    job = cluster.submit("-a 0-1%1 -o logs/%a.out", stdin=swap.format(outside=victim.parent))
    first, second = cluster.wait(job)
    assert (first["state"], second["state"]) == ("COMPLETED", "BOOT_FAIL")
    assert cause in second["reason"]
    assert victim.read_text() == "precious"


def test_a_task_that_swaps_its_own_output_file_writes_nothing_outside(cluster, new_terminal):
    victim = new_terminal().write("victim", "precious")
    task = cluster.finish("-o out", stdin=f"ln -sf {victim} out; echo after")
    assert (task["stdout"], victim.read_text()) == ("after\n", "precious")


def test_endless_output_keeps_its_head_and_tail(cluster):
    task = cluster.finish("--image host -o out", stdin="echo first; yes | head -c 50M; echo last")
    assert len(task["stdout"]) == 8 << 20
    assert task["stdout"].startswith("first\ny\n")
    assert task["stdout"].endswith("y\nlast\n")
    assert (cluster.folder / "out").read_text().endswith("stops at its limit of 8388608 bytes]\n")


def test_no_line_is_lost_when_a_script_exits_at_once(cluster):
    task = cluster.finish("--image host --wrap 'exec seq 500000'")
    assert task["stdout"].split() == [str(i) for i in range(1, 500001)]


def test_collect_takes_regular_files_and_follows_no_link(cluster):
    script = """mkdir -p logs/deep/er tree/sub; echo a > logs/a.log; echo b > logs/deep/er/b.log
        echo c > logs/c.txt; echo d > tree/sub/d; echo h > logs/.hidden.log; seq 600000 > /tmp/big
        ln -s /etc/passwd logs/link.log; ln -s /etc logs/etc; mkfifo logs/pipe.log
        ln -s /proc/self/environ direct; ln -s /proc/1 agent"""
    globs = ["logs/**/*.log", "tree", "/tmp/big", "none*", "direct", "agent/environ", "agent/fd/*"]
    flags = " ".join(f"--collect '{glob}'" for glob in globs)
    task = cluster.finish(f"--image host -D /work {flags}", stdin=script)
    assert task["state"] == "COMPLETED"
    cluster.run(f"dcp {task['id']}: got")
    files = {path.name: path for path in (cluster.folder / "got").rglob("*") if not path.is_dir()}
    assert sorted(files) == ["a.log", "b.log", "big", "d"]
    assert files["big"].read_text().split() == [str(i) for i in range(1, 600001)]


def test_collecting_past_the_limit_fails_the_task_and_keeps_what_fits(cluster):
    script = "echo small > a; truncate -s 1T b"
    task = cluster.finish("--image host -D /work --collect '*'", stdin=script)
    assert (task["state"], task["collected_files"]) == ("FAILED", 1)
    assert "over the limit of 256M" in task["reason"]


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("srun echo -n 2", "2"),
        ("srun -n1 -N 1 --cpus-per-task 4 --mpi=none -l echo ran", "ran\n"),
        ("srun -D /usr -- pwd", "/usr\n"),
        ("srun -n 4 echo ran", ""),
        ("srun --output=%3t-%%.x echo ran && echo then && cat 000-%.x", "then\nran\n"),
        ("srun --multi-prog echo ran", ""),
    ],
)
def test_srun_runs_its_command_once_or_refuses(cluster, line, output):
    task = cluster.finish("", stdin=line)
    assert (task["stdout"], task["state"]) == (output, "COMPLETED" if output else "FAILED")


def test_short_tasks_that_wait_behind_a_long_one_are_handed_back_and_run_once(new_cluster):
    cluster = new_cluster(cpus=1)
    script = """echo $DSEC_ARRAY_TASK_ID; case $DSEC_ARRAY_TASK_ID in *0) sleep 0.7 ;; esac"""
    job = cluster.submit("--image host -a 1-45", stdin=script)
    tasks = cluster.wait(job)
    assert [(task["attempts"], cluster.log(task)) for task in tasks] == [
        (1, f"{index}\n") for index in range(1, 46)
    ]
    moment = datetime.fromisoformat
    spans = sorted((moment(task["started_at"]), moment(task["ended_at"])) for task in tasks)
    rounding = timedelta(milliseconds=1)
    assert all(end - rounding <= start for (_, end), (start, _) in pairwise(spans))
