"""drun, dexec and dcp on live sandboxes, as a user types them."""

import fcntl
import hashlib
import os
import pty
import random
import select
import signal
import termios

import pytest

from dsec import api
from dsec.spec import InteractiveSpec
from dsec.units import MIB
from tests.support.waiting import wait_until

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


def interactive(cluster, **fields):
    creation = api.Creation(specs=[InteractiveSpec(**fields)], sandboxes=[api.WantedSandbox()])
    (created,) = cluster.call(api.CREATE, creation)
    cluster.wait_for_state(created.id, "RUNNING")
    return created.id


def only_job(cluster):
    (entry,) = wait_until(lambda: cluster.call(api.QUEUE, api.TaskFilter()), "a job")
    return entry.job_id


@pytest.fixture
def box(cluster):
    return interactive(cluster)


@pytest.fixture(params=["drun", "dexec"])
def runner(request, cluster):
    """The start of a command line that runs the rest of it in a sealed sandbox."""
    return "drun --image host" if request.param == "drun" else f"dexec {interactive(cluster)} --"


class Screen:
    """A pseudo-terminal, with one command in its foreground."""

    def __init__(self, cluster, command):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (31, 101))
        self.settings = termios.tcgetattr(self.device)
        self.text = ""
        self.process = cluster.start(
            f"exec {command}",
            env={"TERM": "vt220"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, text):
        def shown():
            while select.select([self.keyboard], [], [], 0)[0]:
                self.text += os.read(self.keyboard, 65536).decode(errors="replace")
            return text in self.text

        try:
            wait_until(shown)
        except AssertionError:
            pytest.fail(f"{text!r} is not on the screen:\n{self.text}")

    @property
    def is_restored(self):
        return termios.tcgetattr(self.device) == self.settings


@pytest.fixture
def new_screen(cluster):
    screens = []
    yield lambda command: screens.append(Screen(cluster, command)) or screens[-1]
    for screen in screens:
        os.close(screen.keyboard)
        os.close(screen.device)


def test_streams_stay_apart_and_the_exit_code_is_the_commands(cluster, runner):
    done = cluster.run(f"{runner} sh -c 'cat; echo err >&2; exit 7'", stdin="in", check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("in", "err\n", 7)


def test_arguments_arrive_as_they_are(cluster, runner):
    words = ["$(touch x)", "a b", "", "*", "--help", "-t", "it's\n"]
    printed = cluster.output([*runner.split(), "printf", "[%s]", *words])
    assert printed == "".join(f"[{word}]" for word in words)


def test_more_than_is_kept_goes_in_and_comes_out_whole(cluster, runner):
    data = random.Random(0).randbytes(20 * MIB)
    done = cluster.run(f"{runner} tee /dev/stderr", stdin=data, text=False)
    digests = {hashlib.sha256(each).digest() for each in (data, done.stdout, done.stderr)}
    assert len(digests) == 1


def test_input_that_is_closed_or_never_read_holds_nothing_up(cluster, runner):
    assert cluster.output(f"{runner} wc -c <&-") == "0\n"
    assert cluster.output(f"yes | {runner} head -1") == "y\n"


def test_a_missing_program_is_127(cluster, runner):
    done = cluster.run(f"{runner} no-such-program", check=False)
    assert (done.returncode, "no-such-program" in done.stderr) == (127, True)


def test_a_terminal_has_the_users_size_kind_and_keys(runner, new_screen):
    screen = new_screen(runner.replace("drun", "drun --pty").replace("dexec", "dexec -t") + " sh")
    screen.type("echo $TERM $(stty size) $(test -t 2 && echo tty)\n")
    screen.expect("vt220 31 101 tty")
    assert not screen.is_restored
    termios.tcsetwinsize(screen.device, (40, 120))
    screen.type('until [ "$(stty size)" = "40 120" ]; do sleep 0.02; done; echo re$0ized\n')
    screen.expect("reshized")
    screen.type("sh -c 'echo a$0leep; exec sleep 600'\n")
    screen.expect("ashleep")
    screen.type("\x03exit 9\n")
    assert (screen.process.wait(), screen.is_restored) == (9, True)


def test_drun_writes_no_file_unless_asked_and_then_prints_nothing(cluster):
    assert cluster.output("drun pwd") == f"{cluster.folder}\n"
    assert not list(cluster.folder.iterdir())
    done = cluster.run("drun -e err.txt sh -c 'echo out; echo err >&2'")
    assert (done.stdout, done.stderr) == ("out\n", "")
    done = cluster.run("drun -o all.txt sh -c 'echo out; echo err >&2'")
    assert (done.stdout, done.stderr) == ("", "")
    assert cluster.output("cat err.txt all.txt") == "err\nout\nerr\n"


def test_drun_says_why_it_waits(cluster):
    blocker = cluster.submit("-c 4 --wrap 'sleep 600'")
    cluster.wait_for_state(blocker, "RUNNING")
    process = cluster.start("drun echo ran")
    assert process.stderr.readline() == f"drun: task {blocker + 1} is queued (Resources)\n"
    cluster.run(f"dcancel {blocker}")
    assert (process.stdout.read(), process.wait()) == ("ran\n", 0)


def test_drun_reads_on_from_the_controller_once_the_sandbox_is_gone(cluster):
    process = cluster.start(f"drun sh -c 'echo first; {UNTIL_GO}; seq 400000'")
    assert process.stdout.readline() == "first\n"
    job = only_job(cluster)
    cluster.write("go", "")
    cluster.wait(job)
    wait_until(lambda: not os.listdir(cluster.home.node("node1").sandboxes))
    assert process.stdout.read().split() == [str(n) for n in range(1, 400001)]
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_drun_gets_the_output_of_a_task_that_it_never_saw_running(cluster):
    process = cluster.start(["drun", "-H", "sh", "-c", "echo out; exit 3"])
    assert "JobHeldUser" in process.stderr.readline()
    job = only_job(cluster)
    process.send_signal(signal.SIGSTOP)
    cluster.run(f"dctl release {job}")
    cluster.wait(job)
    process.send_signal(signal.SIGCONT)
    assert (process.stdout.read(), process.wait()) == ("out\n", 3)


@pytest.mark.parametrize(
    ("arguments", "status", "line"),
    [
        ("-t 1s sleep 600", 124, "TIMEOUT"),
        ("sh -c 'kill -SEGV $$'", 139, "killed by SIGSEGV"),
        ("sh -c 'echo { > $DSEC_RESULT'", 1, "FAILED"),
        ("--image host -D /proc/nowhere true", 125, "BOOT_FAIL"),
        ("echo a >/dev/full", 125, "No space left"),
        ("-c 999 true", 125, "999"),
    ],
)
def test_an_end_that_is_no_plain_exit_gets_a_line_and_a_status(cluster, arguments, status, line):
    done = cluster.run(f"drun {arguments}", check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1), done.stderr
    assert line in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_drun_cancels_the_task_and_shows_its_last_words(cluster, number):
    script = "trap 'echo bye; exit' TERM; echo ready; sleep 600 & wait"
    process = cluster.start(["drun", "sh", "-c", script])
    assert process.stdout.readline() == "ready\n"
    job = only_job(cluster)
    process.send_signal(number)
    assert (process.stdout.read(), process.wait()) == ("bye\n", 128 + number)
    assert cluster.wait(job)[0]["state"] == "CANCELLED"


def test_ctrl_c_withdraws_a_task_that_waits(cluster):
    process = cluster.start(["drun", "-H", "true"])
    process.stderr.readline()
    job = only_job(cluster)
    process.send_signal(signal.SIGINT)
    assert (process.wait(), cluster.states(job)) == (130, ["CANCELLED"])


def test_a_reader_that_leaves_cancels_the_task(cluster):
    process = cluster.start(["drun", "yes"])
    process.stdout.readline()
    job = only_job(cluster)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)
    assert cluster.wait(job)[0]["state"] == "CANCELLED"


def test_a_task_that_somebody_cancels_is_no_success(cluster):
    process = cluster.start(["drun", "sh", "-c", "trap 'exit 0' TERM; echo; sleep 600 & wait"])
    process.stdout.readline()
    cluster.run(f"dcancel {only_job(cluster)}")
    assert ("CANCELLED" in process.stderr.read(), process.wait()) == (True, 143)


@pytest.mark.slow
def test_drun_and_dexec_outlast_restarts_of_both_daemons(new_cluster):
    cluster = new_cluster()
    pipe = {"stdin": -1}
    processes = [
        cluster.start(f"{runner} cat", **pipe)
        for runner in ("drun", f"dexec {interactive(cluster)} --")
    ]
    for process in processes:
        print("before", file=process.stdin, flush=True)
        assert process.stdout.readline() == "before\n"
    cluster.kill("dsecctld")
    cluster.kill("node1")
    for process in processes:
        print("between", file=process.stdin, flush=True)
    cluster.up()
    for process in processes:
        assert (*process.communicate("after\n"), process.returncode) == ("between\nafter\n", "", 0)


def test_dexec_takes_a_user_a_folder_and_variables(cluster, box):
    show = "sh -c 'echo $(id -u) $PWD $A $B'"
    command = f"dexec -u 1000 -D /tmp -e A=x=y -e B {box} {show}"
    assert cluster.output(command, env={"B": "mine"}) == "1000 /tmp x=y mine\n"


def test_dexec_with_no_command_is_a_shell(cluster, box, new_screen):
    assert cluster.output(f"dexec {box}", stdin="echo $((6 * 7))") == "42\n"
    screen = new_screen(f"dexec {box}")
    screen.type("test -t 0 && echo on a tt$(echo y)\n")
    screen.expect("on a tty")
    cluster.run(f"dcancel {box}")
    screen.expect("dexec: ")
    assert (screen.process.wait() != 0, screen.is_restored) == (True, True)


def test_dexec_and_dcp_reach_a_running_batch_task(cluster):
    job = cluster.submit(f"--image host -a 3 -D /tmp --wrap 'echo made >mine; {UNTIL_GO}; cat go'")
    cluster.wait_for_state(job, "RUNNING")
    wait_until(lambda: cluster.run(f"dexec {job}_3 -- cat mine", check=False).stdout == "made\n")
    assert cluster.output(f"dcp {job}_3:mine /dev/stdout") == "made\n"
    cluster.write("word", "done\n")
    cluster.run(f"dcp word {job}_3:")
    cluster.run(f"dexec {job}_3 -- mv word go", check=False)  # The sandbox may end first.
    assert cluster.log(cluster.wait(job)[0]) == "done\n"


@pytest.mark.parametrize("how", ["signal", "reader"])
def test_when_dexec_is_ended_so_is_all_of_its_command(cluster, box, how):
    script = "trap '' INT; setsid sleep 600 & echo $! >/tmp/pid; while echo x; do sleep 0.02; done"
    process = cluster.start(["dexec", box, "--", "sh", "-c", script])
    process.stdout.readline()
    if how == "signal":
        process.send_signal(signal.SIGINT)
    else:
        process.stdout.close()
    assert process.wait() == {"signal": 130, "reader": 141}[how]
    assert cluster.output(f"dexec {box} -- sh -c 'test -d /proc/$(cat /tmp/pid); echo $?'") == "1\n"


def test_dcp_copies_as_cp_does_into_out_of_and_between_sandboxes(cluster, box):
    other = interactive(cluster)
    cluster.write("tree/sub/run.sh", "echo hi\n", mode=0o755)
    os.utime(cluster.write("tree/a b", b"\xff"), (1000, 1000))
    (cluster.folder / "tree/link").symlink_to("a b")
    cluster.run(f"dcp tree {box}:/tmp && dcp tree {box}:/tmp/renamed && dcp tree/. {box}:/srv/x/")
    cluster.run(f"dcp {box}:/tmp/tree {other}:/tmp && dcp {box}:/srv/x/sub/run.sh {other}:/new/")
    cluster.run(f"mkdir out && dcp {other}:/tmp/tree out && dcp {box}:/tmp/renamed/ copy")
    cluster.run(f"dcp {other}:/new/run.sh one.sh && dcp {box}:/srv/x/. out/")
    for copy in ("out/tree", "copy"):
        cluster.run(f"diff -r --no-dereference tree {copy}")
        assert (cluster.folder / copy / "a b").stat().st_mtime == 1000
    assert cluster.output("./one.sh; out/sub/run.sh") == "hi\nhi\n"


def test_dcp_puts_collected_files_into_a_sandbox(cluster, box):
    job = cluster.finish("--image host --collect r.txt --wrap 'echo kept >r.txt'")["id"]
    cluster.run(f"dcp {job}:r.txt {box}:/tmp")
    assert cluster.output(f"dexec {box} -- cat /tmp/r.txt") == "kept\n"


def test_a_mistake_gets_a_line_or_two_that_names_it(cluster, box):
    held, ended = cluster.submit("-H -a 0-1 --wrap true"), cluster.finish("--wrap true")["id"]
    cluster.write("file", "")
    for command, cause in {
        "drun": "CMD",
        "drun -a 0-9 true": "--array",
        "drun --pty -o x true": "--pty",
        "dexec 999999 -- true": "999999",
        f"dexec {held} -- true": f"{held}_0",
        f"dexec {held}_0 -- true": "PENDING",
        f"dexec {ended} -- true": "COMPLETED",
        f"dexec -e NO_SUCH_VARIABLE {box} -- true": "NO_SUCH_VARIABLE",
        f"dcp nothing {box}:": "nothing",
        f"dcp {box}:/nothing .": "/nothing",
        f"dcp file {ended}:": "COMPLETED",
        f"dcp file {box}:/etc/passwd/x": "/etc/passwd",
    }.items():
        error = cluster.refused(command)
        assert error.startswith(f"{command.split()[0]}: "), command
        assert cause in error, command
        assert len(error.splitlines()) <= 2, command


def test_the_other_commands_make_sense_of_an_interactive_task(cluster):
    box = interactive(cluster, name="rollout", labels={"run": "7"}, memory_bytes=64 * MIB)
    assert cluster.output("dq -h --label run=7 -o '%i %j %T %m'") == f"{box} rollout RUNNING 64M\n"
    assert "interactive" in cluster.output(f"dctl show {box}")
    assert "limits of 1 CPUs and 64M" in cluster.output("dctl show node1")
    done = cluster.run(f"dlog -f {box}", check=False)
    assert (done.stdout, "interactive" in done.stderr) == ("", True)
    cluster.run("dcancel -n rollout")
    cluster.wait_for_state(box, "CANCELLED")
    (task,) = cluster.json(f"dacct -j {box} --json")
    assert (task["name"], task["attempts"], task["cpu_seconds"] >= 0) == ("rollout", 1, True)


def test_everyday_commands_load_no_event_loop(cluster):
    job = cluster.finish("--collect r --wrap 'touch r'")["id"]
    for command in ("dq", f"dacct -j {job}", "dsub -H --wrap true", f"dcp {job}:r copy"):
        report = cluster.run(command, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
        assert loaded & {"click", "asyncio", "aiohttp"} == {"click"}, command
