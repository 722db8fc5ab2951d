"""dq, dacct, dinfo, dlog, dcp and dctl show, as a user types them."""

import os
import pty
import signal

import pytest

KEYS = {"id", "job_id", "index", "name", "user", "state", "reason", "node", "exit_code", "attempts"}
KEYS |= {"result", "submitted_at", "started_at", "ended_at", "cpu_seconds", "max_memory_bytes"}
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture
def sweep(cluster):
    """Four tasks that give their row as their result, but for the last, which fails."""
    rows = [("a", "true"), ("a", "false"), ("=b", "true"), ("=b", "true")]
    lines = [f'{{"model": "{model}", "ok": {ok}}}\n' for model, ok in rows]
    cluster.write("rows.jsonl", "".join(lines))
    script = """[ $DSEC_ARRAY_TASK_ID != 3 ] || exit 7
        sed 's/"model"/"echoed"/' $DSEC_INPUT > $DSEC_RESULT"""
    job = cluster.submit("--manifest rows.jsonl", stdin=script)
    cluster.wait(job)
    return job


def test_dq_folds_an_array_and_says_why_it_waits(cluster):
    job = cluster.submit("-J sweep -a 0-99%2 --wrap 'sleep 600'")
    cluster.wait_for_state(f"{job}_[0-1]", "RUNNING")
    header, *lines = [line.split() for line in cluster.output("dq").splitlines()]
    assert header[0] == "JOBID"
    assert {(line[0], line[4], line[-1]) for line in lines} == {
        (f"{job}_0", "RUNNING", "node1"),
        (f"{job}_1", "RUNNING", "node1"),
        (f"{job}_[2-99%2]", "PENDING", "(JobArrayTaskLimit)"),
    }


def test_dq_filters_and_unfolds(cluster):
    array = cluster.submit("-H -J first -a 1-5 --label run=7 --wrap true")
    single = cluster.submit("-H -J second --wrap true")
    assert cluster.output(f"dq -hr -o %i -j '{array}_[2-3]'") == f"{array}_2\n{array}_3\n"
    assert cluster.output("dq -h -o %i -n second -t pd") == f"{single}\n"
    assert cluster.output("dq -h -o %j --label run=7") == "first\n"
    assert cluster.output("dq -h -t R; dq -h -u somebody-else") == ""


def test_dq_and_dacct_print_the_same_object_for_each_task(cluster):
    jobs = [cluster.submit("-H -a 4,6 --wrap true"), cluster.submit("-H --wrap true")]
    tasks = cluster.json("dq --json")
    assert [task["index"] for task in tasks] == [4, 6, None]
    assert set(tasks[0]) >= KEYS
    assert cluster.json(f"dacct --json -j {jobs[0]},{jobs[1]}") == tasks


def test_a_long_listing_is_whole_and_its_reader_may_leave(cluster):
    job = cluster.submit("-H -a 0-11999 --wrap true")
    assert cluster.output(f"dacct -n -j {job} --columns index").split() == [*map(str, range(12000))]
    done = cluster.run("dq -r | head -1")
    assert (done.stdout.split()[0], done.stderr) == ("JOBID", "")


def test_dq_watch_shows_changes_until_ctrl_c(cluster):
    watch = cluster.start(["dq", "--watch", "-o", "%j"])
    assert watch.stdout.readline() == "NAME\n"
    cluster.submit("-H -J later --wrap true")
    assert "later\n" in iter(watch.stdout.readline, "")
    watch.send_signal(signal.SIGINT)
    assert watch.communicate()[1].strip() == ""


def test_a_name_with_escape_codes_is_inert_wherever_it_shows(cluster):
    job = cluster.submit(r"-H -J $'=1+1\e[2J' --wrap true")
    for command in ("dq", "dq -o %j", f"dacct -j {job}", f"dctl show {job}"):
        assert r"=1+1\x1b[2J" in cluster.output(command)
    assert cluster.output(f"dacct -j {job} -n --csv --columns name") == "'=1+1\\x1b[2J\n"


def test_dacct_shows_manifest_columns_and_result_keys(cluster, sweep):
    assert cluster.output(f"dacct -j {sweep} --csv --columns index,state,model,result.ok") == (
        "index,state,model,result.ok\n"
        "0,COMPLETED,a,true\n1,COMPLETED,a,false\n2,COMPLETED,'=b,true\n3,FAILED,'=b,\n"
    )
    done = cluster.run(f"dacct -j {sweep} --columns model,modle")
    assert done.stdout.splitlines()[0].split()[-3:] == ["REASON", "model", "modle"]
    assert "'modle'" in done.stderr
    (task,) = cluster.json(f"dacct -j {sweep}_2 --json --columns model,echoed")
    assert task["columns"] == {"model": "=b", "echoed": "=b"}


def test_dacct_filters_by_state_and_time(cluster, sweep):
    def indices(flags):
        return cluster.output(f"dacct -n -j {sweep} --columns index {flags}").split()

    assert indices("-s f,to -S now-1hour -E now+1hour") == ["3"]
    assert indices("-S now+1hour") == indices("-E now-1hour") == []


def test_a_summary_says_how_many_tasks_gave_no_result(cluster, sweep):
    summary = cluster.json(f"dacct -j {sweep} --summary --json")
    assert summary["states"] == {"COMPLETED": 3, "FAILED": 1}
    assert summary["results"] == {"result.ok": {"mean": 2 / 3, "count": 3, "missing": 1}}
    table = cluster.output(f"dacct -j {sweep} --summary --group-by model")
    assert [line.split() for line in table.splitlines()] == [
        ["model", "TASKS", "COMPLETED", "FAILED", "mean(result.ok)", "missing(result.ok)"],
        ["a", "2", "2", "0", "0.5", "0"],
        ["=b", "2", "1", "1", "1", "1"],
    ]


def test_dinfo_shows_what_is_reserved(cluster):
    cluster.wait_for_state(cluster.submit("-c 1.5 --mem 2G --wrap 'sleep 600'"), "RUNNING")
    line = cluster.output("dinfo -h").split()
    assert line[:7] == ["node1", "main*", "mixed", "1", "0", "1.5/4", "2G/8G"]
    (node,) = cluster.json("dinfo --json")
    assert cluster.json("dctl show node node1 --json")["pid"] == node["pid"] == cluster.pid("node1")
    assert "1.5 of 4 reserved" in cluster.output("dctl show node1")


def test_dctl_show_gives_a_tasks_attempts_and_whose_failure_it_was(cluster):
    job = cluster.submit("-a 5 --retries 1 --wrap 'exit $((DSEC_ATTEMPT + 2))'")
    cluster.wait(job)
    history = cluster.json(f"dctl show {job}_5 --json")["attempt_history"]
    assert [attempt["exit_code"] for attempt in history] == [3, 4]
    assert "FAILED (the task's own failure)" in cluster.output(f"dctl show job {job}_5")
    assert cluster.json(f"dctl show job {job} --json")["spec"]["retries"] == 1


def test_dlog_gives_a_pipe_the_bytes_and_a_terminal_no_escape_code(cluster):
    job = cluster.finish("", stdin=r"printf '\377\033[2J\033[31mred'; echo oops >&2")["id"]
    assert cluster.output(f"dlog {job}", text=False) == b"\xff\x1b[2J\x1b[31mred"
    assert cluster.output(f"dlog --stderr {job}") == "oops\n"
    screen, terminal = pty.openpty()
    cluster.run(f"dlog {job}", stdout=terminal)
    assert os.read(screen, 100) == rb"\xff\x1b[2Jred"
    os.close(screen)
    os.close(terminal)


def test_dlog_follows_a_task_from_pending_to_its_end(cluster):
    job = cluster.submit(f"-H --wrap 'echo first; {UNTIL_GO}; seq 100000'")
    assert "has not started" in cluster.run(f"dlog {job}").stderr
    follower = cluster.start(f"dlog -f {job}")
    cluster.run(f"dctl release {job}")
    assert follower.stdout.readline() == "first\n"
    assert cluster.output(f"dlog {job}") == "first\n"
    cluster.write("go", "")
    assert follower.stdout.read().split() == [str(n) for n in range(1, 100001)]
    assert (follower.stderr.read(), follower.wait()) == ("", 0)


def test_dlog_follows_into_the_next_attempt(cluster):
    job = cluster.submit(f"--retries 1 --wrap 'echo try $DSEC_ATTEMPT; {UNTIL_GO}; false'")
    follower = cluster.start(f"dlog -f {job}")
    assert follower.stdout.readline() == "try 1\n"
    cluster.write("go", "")
    assert follower.stdout.read() == "try 2\n"
    assert follower.stderr.read() == "dlog: attempt 2 begins\n"


def test_dlog_stops_following_a_task_that_was_cancelled_before_it_started(cluster):
    job = cluster.submit("-H --wrap true")
    follower = cluster.start(f"dlog -f {job}")
    cluster.run(f"dcancel {job}")
    assert (follower.communicate()[0], follower.returncode) == ("", 0)


@pytest.mark.slow
def test_dlog_follows_through_restarts_of_both_daemons(new_cluster):
    cluster = new_cluster()
    job = cluster.submit(f"--wrap 'echo before; {UNTIL_GO}; echo after'")
    follower = cluster.start(f"dlog -f {job}")
    assert follower.stdout.readline() == "before\n"
    cluster.kill("dsecctld")
    cluster.kill("node1")
    cluster.write("go", "")
    cluster.up()
    assert (follower.stdout.read(), follower.wait()) == ("after\n", 0)


def test_dlog_accounts_for_every_byte_that_was_dropped(cluster):
    (task,) = cluster.wait(cluster.submit("--image host --wrap 'yes | head -c 9000000'"))
    done = cluster.run(f"dlog {task['id']}")
    assert done.stderr == f"dlog: {9_000_000 - len(done.stdout):,} bytes were dropped here\n"


def test_dlog_prints_several_tasks_in_turn(cluster):
    job = cluster.submit("-a 0-2 --wrap 'echo $DSEC_ARRAY_TASK_ID'")
    cluster.wait(job)
    done = cluster.run(f"dlog '{job}_[1-2]'")
    assert (done.stdout, done.stderr) == ("1\n2\n", f"dlog: task {job}_1\ndlog: task {job}_2\n")


def test_dcp_fetches_a_job_a_task_a_folder_or_a_file(cluster):
    script = "mkdir out; echo $DSEC_ARRAY_TASK_ID | tee out/a.txt b.txt"
    job = cluster.submit("--image host -a 1-2 --collect 'out/*' --collect b.txt", stdin=script)
    cluster.wait(job)
    cluster.run(f"dcp {job}: all && dcp {job}_2: one && dcp '{job}_[2-9:2]:b.txt' some")
    cluster.run(f"dcp {job}_1:out/a.txt renamed && dcp {job}_1:b.txt . && dcp {job}_1:out folder")
    files = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert {str(path.relative_to(cluster.folder)): int(path.read_text()) for path in files} == {
        **dict.fromkeys(["all/1/out/a.txt", "all/1/b.txt", "renamed", "b.txt", "folder/a.txt"], 1),
        **dict.fromkeys(["all/2/out/a.txt", "all/2/b.txt", "one/out/a.txt", "one/b.txt"], 2),
        "some/2/b.txt": 2,
    }
    assert cluster.output(f"dcp {job}_2:b.txt /dev/stdout") == "2\n"
    assert "no collected file 'c.txt'" in cluster.refused(f"dcp {job}_1:c.txt .")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("dq -t sleepy", "'sleepy' is not a state"),
        ("dq -j sweep", "'sweep' is not an id"),
        ("dacct -S soon", "'soon' is not a time"),
        ("dlog 999999", "999999"),
        ("dcp 999999: out", "999999"),
        ("dcp here there", "names a task"),
        ("dctl show 999999", "999999"),
        ("dctl show node n9", "no node 'n9'"),
    ],
)
def test_a_mistake_gets_a_line_or_two_that_names_it(cluster, command, cause):
    error = cluster.refused(command)
    assert error.startswith(f"{command.split()[0]}: ")
    assert cause in error
    assert len(error.splitlines()) <= 2


def test_with_no_cluster_a_command_says_how_to_start_one(new_terminal):
    assert "dsec up" in new_terminal().refused("dq")
