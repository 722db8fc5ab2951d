"""`libdsec.sync`, from threads, loops, forks and a terminal."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import sync
from tests.support.waiting import wait_until

# The shared node has 4 CPUs, and lets limits add up to 64 times that.
WHOLE_NODE = sync.DSecContainerRunArgs(cpu_cores_limit=256)
OPENING = """
import libdsec.sync as dsec
client = dsec.DSecClient()
client.open()
sandbox = client.run_container(dsec.DSecContainerRunArgs(cpu_cores_limit=256))
print(sandbox.id, flush=True)
"""
FORKS = """
import os, sys
shell = sandbox.open_shell()
for number in range(3):
    if not os.fork():
        shell.run(f"seen+={number}")
        assert [each.id for each in client.list_sandboxes()] == [sandbox.id]
        if number:
            client.close()
        sys.exit()
    assert os.wait()[1] == 0
    print(shell.run("echo $seen").stdout, end="", flush=True)
"""


@pytest.fixture
def client(cluster):
    with sync.DSecClient(cluster.url) as client:
        yield client


def start_program(cluster, rest):
    program = cluster.start([sys.executable, "-c", OPENING + rest])
    return program, program.stdout.readline().strip()


def test_the_same_calls_work_without_await(client, tmp_path):
    with client.run_container(sync.DSecContainerRunArgs(name="blocking")) as sandbox:
        sandbox.write_file("/file", "text")
        sandbox.download("/file", tmp_path)
        with sandbox.open_shell() as shell:
            assert shell.run("cat /file").stdout == (tmp_path / "file").read_text() == "text"
        process = sandbox.start("cat")
        process.write("in")
        process.close_stdin()
        assert (b"".join(process.stdout), process.wait().exit_code) == (b"in", 0)
        with pytest.raises(FileNotFoundError):
            sandbox.read_file("/missing")
        (listed,) = client.list_sandboxes(name="blocking")
        assert client.stop([listed]) == 1
    assert sandbox.state() is sync.State.COMPLETED


def test_a_job_is_waited_for_without_await(client):
    job = client.submit(wrap="echo 1 >$DSEC_RESULT", image="host", array="0-2")
    assert [task.result for task in job.results()] == [1, 1, 1]
    assert client.job(job.id).wait().done


def test_leaving_an_array_early_withdraws_the_rest(client):
    for sandbox in client.run_containers(WHOLE_NODE, 20):  # noqa: B007
        break
    assert [each.id for each in client.list_sandboxes()] == [sandbox.id]


def test_many_threads_share_a_client(client):
    def rollout(number):
        with client.run_container() as sandbox:
            sandbox.write_file("/n", str(number))
            return int(sandbox.run_shell("cat /n").stdout)

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(rollout, range(48))) == list(range(48))


async def test_it_works_inside_a_running_loop(client):
    assert [each.run_shell("echo hi").stdout for each in client.run_containers(count=1)] == ["hi\n"]


def test_a_forked_child_uses_the_parents_objects_and_leaves_them_working(cluster):
    program, _ = start_program(cluster, FORKS)
    assert program.communicate() == ("0\n01\n012\n", "")


def test_ctrl_c_kills_the_command_and_the_client_goes_on(cluster, client):
    rest = """
try:
    sandbox.run_shell("echo $$ >/pid; exec sleep 600")
except KeyboardInterrupt:
    while not sandbox.run_shell("kill -0 $(cat /pid)").exit_code:
        pass
    print("gone")
"""
    program, sandbox_id = start_program(cluster, rest)
    sandbox = client.attach(sandbox_id)
    wait_until(lambda: sandbox.run_shell("[ -s /pid ]").exit_code == 0)
    program.send_signal(signal.SIGINT)
    assert program.communicate() == ("gone\n", "")


def test_ctrl_c_withdraws_a_sandbox_that_waits(cluster, client):
    program, sandbox_id = start_program(cluster, "client.run_container()")
    wait_until(lambda: len(client.list_sandboxes()) == 2)
    program.send_signal(signal.SIGINT)
    assert program.communicate()[1].endswith("KeyboardInterrupt\n")
    assert [each.id for each in client.list_sandboxes()] == [sandbox_id]


def test_a_program_that_closes_nothing_exits_quietly(cluster, client):
    rest = """
stream = sandbox.start("yes").stdout
next(stream)
sandbox.stop()
array = client.run_containers(dsec.DSecContainerRunArgs(cpu_cores_limit=256), 9)
print(next(array).id)
"""
    program, _ = start_program(cluster, rest)
    kept, errors = program.communicate()
    assert (errors, program.returncode) == ("", 0)
    assert [each.id for each in client.list_sandboxes()] == [kept.strip()]


def test_a_warning_points_at_the_caller(client):
    with pytest.warns(UserWarning, match="NOT_SET") as seen:
        client.check(wrap="true", image="host", export="NOT_SET")
    assert [warning.filename for warning in seen] == [__file__]
