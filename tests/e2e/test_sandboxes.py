"""Commands, shells, processes and requests in a sandbox, as a trainer sends them."""

import asyncio
import pickle
import re
import signal
import sys
from pathlib import Path

import pytest

from libdsec import (
    Conflict,
    DSecClient,
    DSecContainerRunArgs,
    DSecError,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    SandboxEnded,
    State,
)
from tests.support.sandboxes import cancel, eventually, succeeds

PAPER = """
import asyncio

async def main():
    from libdsec import DSecClient, DSecContainerRunArgs

    client = DSecClient()
    await client.open()
    args = DSecContainerRunArgs(
        container_image="host",
        memory_limit_mb=4096, cpu_cores_limit=4,
        ttl_running_stop=300,   # idle timeout, seconds
        network_rules={"npm": False, "pypi": True},
        init_user="root",
    )
    sandbox = await client.run_container(args, timeout=120)
    result = await sandbox.run_shell("echo hello world")
    await sandbox.stop()
    print(result.stdout, end="")

asyncio.run(main())
"""
SERVER = """
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.send_header("X-Seen", self.path + " " + self.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(body)
server = HTTPServer(("127.0.0.1", 8000), Echo)
print("ready", flush=True)
server.serve_forever()
"""


async def drain(stream):
    return b"".join([piece async for piece in stream])


def test_the_papers_example_runs_as_printed(cluster):
    done = cluster.run([sys.executable, "-c", PAPER])
    assert (done.stdout, done.stderr) == ("hello world\n", "")
    assert cluster.json("dq --json") == []


def test_the_guides_first_programs_run(cluster):
    guide = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
    programs = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[:2]
    outputs = [cluster.output([sys.executable, "-c", program]) for program in programs]
    assert outputs == ["hello world\n"] * 2


async def test_the_args_reach_the_sandbox(client):
    args = DSecContainerRunArgs(
        env={"A": "b c"}, workdir="/tmp", init_user="nobody", name="n", labels={"k": "v"}
    )
    sandbox = await client.run_container(args)
    assert (await sandbox.run_shell('echo "$A $PWD $(id -un)"')).stdout == "b c /tmp nobody\n"
    assert (sandbox.name, sandbox.labels, sandbox.index) == ("n", {"k": "v"}, 0)


async def test_a_command_takes_its_input_folder_variables_and_user(sandbox):
    result = await sandbox.run_shell(
        'cat; printf "\\xff$A $PWD $UID" >&2; exit 3', stdin="é", cwd="/tmp", env={"A": "1"}, user=7
    )
    assert (result.exit_code, result.stdout, result.stderr) == (3, "é", "\ufffd1 /tmp 7")
    assert result.stderr_bytes.startswith(b"\xff")
    assert not any([result.timed_out, result.oom_killed, result.truncated])
    assert pickle.loads(pickle.dumps(result)) == result


async def test_exec_passes_arguments_as_they_are(sandbox):
    assert (await sandbox.exec(["printf", "<%s>", "$(id)", "", "a b"])).stdout == "<$(id)><><a b>"


async def test_a_timeout_and_a_flood_are_results(sandbox):
    assert (await sandbox.run_shell("sleep 600", timeout=0.1)).timed_out
    assert (await sandbox.run_shell("head -c 9M /dev/zero")).truncated


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.run_shell(["ls"]), "cmd must be a str"),
        (lambda s: s.run_shell("a\0b"), "NUL"),
        (lambda s: s.run_shell("\ud800"), "surrogate"),
        (lambda s: s.run_shell("true", timeout=-1), "timeout must be"),
        (lambda s: s.run_shell("true", env={"A": 1}), r"env\['A'\] must be a str"),
        (lambda s: s.run_shell("true", key=""), "key is empty"),
        (lambda s: s.exec("ls -l"), "argv must be a list"),
        (lambda s: s.exec([]), "no program"),
        (lambda s: s.write_file("f", 5), "data must be bytes"),
        (lambda s: s.http(0), "port must be"),
        (lambda s: s.http(80, headers={"A": "b\r\nC: d"}), "not an HTTP header"),
    ],
)
async def test_a_bad_argument_is_named(sandbox, call, message):
    with pytest.raises(InvalidRequest, match=message):
        await call(sandbox)


async def test_too_much_input_is_refused_before_it_is_sent(sandbox):
    with pytest.raises(LimitExceeded, match="12M"):
        await sandbox.run_shell("wc -c", stdin=bytes(13 << 20))
    assert await sandbox.history() == []
    assert (await sandbox.run_shell("wc -c", stdin=bytes(11 << 20))).stdout == f"{11 << 20}\n"


async def test_concurrent_commands_each_get_their_own_result(sandbox):
    results = await asyncio.gather(*(sandbox.run_shell(f"echo {n}") for n in range(60)))
    assert [int(result.stdout) for result in results] == list(range(60))


async def test_a_cancel_kills_a_command_that_has_no_key(sandbox):
    running = asyncio.create_task(sandbox.run_shell("echo $$ >/pid; exec sleep 600"))
    await eventually(lambda: succeeds(sandbox, "[ -s /pid ]"))
    await cancel(running)
    await eventually(lambda: succeeds(sandbox, "! kill -0 $(cat /pid)"))


async def test_a_cancel_leaves_a_command_with_a_key_to_be_found_again(sandbox):
    script = "echo once >>/runs; until [ -e /go ]; do sleep 0.01; done; cat /runs"
    running = asyncio.create_task(sandbox.run_shell(script, key="k"))
    await eventually(lambda: succeeds(sandbox, "[ -s /runs ]"))
    await cancel(running)
    await sandbox.write_file("/go", "")
    result = await sandbox.run_shell(script, key="k")
    assert (result.exit_code, result.stdout) == (0, "once\n")


async def test_a_shell_keeps_its_state_and_is_found_by_its_key(sandbox):
    async with await sandbox.open_shell(env={"A": "1"}) as shell:
        await shell.run("cd /tmp; B=2; sleep 600 & echo $! >/pid")
        again = await sandbox.open_shell(key=shell.key)
        assert (await again.run("echo $PWD $A $B")).stdout == "/tmp 1 2\n"
    with pytest.raises(Conflict):
        await shell.run("true")
    await shell.close()
    await eventually(lambda: succeeds(sandbox, "! kill -0 $(cat /pid)"))


async def test_a_process_is_written_to_and_read_from_as_it_runs(sandbox):
    process = await sandbox.start("cat; echo done >&2")
    await process.write("first\n")
    assert await anext(process.stdout) == b"first\n"
    data = bytes(range(256)) * 50_000  # More than is kept, and than one call carries.

    async def feed():
        await process.write(data)
        await process.close_stdin()

    result, out, _ = await asyncio.gather(process.wait(), drain(process.stdout), feed())
    assert (out == data, process.dropped_bytes, result.exit_code) == (True, 0, 0)
    assert await drain(process.stderr) == b"done\n"
    with pytest.raises(Conflict, match="closed"):
        await process.write("more")


async def test_a_wait_does_not_hang_on_a_reader_that_has_left(sandbox):
    process = await sandbox.start("head -c 40M /dev/zero")
    stream = process.stdout
    await anext(stream)
    waiting = asyncio.create_task(process.wait())
    await sandbox.run_shell("true")
    await stream.aclose()
    assert (await waiting).truncated
    await drain(process.stdout)
    assert process.dropped_bytes > 0


async def test_a_process_is_signalled_and_found_again(sandbox):
    script = "trap 'exit 7' USR1; echo ready; while :; do sleep 0.01; done"
    process = await sandbox.start(script, key="server")
    await anext(process.stdout)
    with pytest.raises(TimeoutError, match="goes on"):
        await process.wait(timeout=0.01)
    await sandbox.process("server").signal(signal.SIGUSR1)
    assert (await process.wait()).exit_code == 7
    with pytest.raises(NotFound):
        await sandbox.process("unknown").wait()


async def test_input_to_a_process_found_again_follows_what_it_had(sandbox):
    await (await sandbox.start("cat", key="cat")).write("one ")
    again = await sandbox.start("cat", key="cat")
    await again.write("two")
    await again.close_stdin()
    assert (await again.wait()).stdout == "one two"


async def test_a_process_is_killed_at_the_end_of_its_block(sandbox):
    async with await sandbox.start(["sleep", "600"]) as process:
        pass
    assert (await process.wait()).exit_code == 137


async def test_a_process_may_have_a_terminal(sandbox):
    process = await sandbox.start("read; stty size", terminal=(10, 20))
    await process.resize(30, 100)
    await process.write("\n")
    assert b"30 100" in await drain(process.stdout)


async def test_http_reaches_a_server_inside(sandbox):
    with pytest.raises(ConnectionRefusedError) as refusal:
        await sandbox.http(8000)
    assert isinstance(refusal.value, DSecError)
    server = await sandbox.start(["python3", "-c", SERVER])
    await anext(server.stdout)
    response = await sandbox.http(8000, "post", "/a b", params={"q": "x&y"}, json={"n": "é"})
    assert (response.status, response.json()) == (201, {"n": "é"})
    assert response.headers["x-seen"] == "/a%20b?q=x%26y application/json"
    assert (await sandbox.http(8000, "GET", "/")).status == 501


async def test_the_history_lists_the_commands(sandbox):
    await sandbox.run_shell("exit 2", key="first")
    await sandbox.exec(["echo", "a b"])
    first, second = await sandbox.history()
    assert (first.key, first.command, first.exit_code) == ("first", "exit 2", 2)
    assert second.command == "echo 'a b'"


async def test_a_stopped_sandbox_says_how_it_ended(sandbox):
    assert await sandbox.state() is State.RUNNING
    await sandbox.stop()
    await sandbox.stop()
    with pytest.raises(SandboxEnded) as end:
        await sandbox.run_shell("true")
    assert end.value.state is await sandbox.state() is State.COMPLETED


async def test_a_time_limit_ends_the_command_that_is_running(client):
    sandbox = await client.run_container(DSecContainerRunArgs(time_limit=1))
    with pytest.raises(SandboxEnded) as end:
        await sandbox.run_shell("sleep 600")
    assert pickle.loads(pickle.dumps(end.value)).state is State.TIMEOUT


async def test_closing_a_client_ends_its_calls_and_leaves_its_sandboxes(cluster, client):
    async with DSecClient(cluster.url) as first:
        sandbox = await first.run_container()
        running = asyncio.create_task(sandbox.run_shell("touch /here; sleep 600"))
        await eventually(lambda: succeeds(sandbox, "[ -e /here ]"))
    with pytest.raises(DSecError, match="closed"):
        await running
    assert await succeeds(await client.attach(sandbox.id), "[ -e /here ]")


async def test_sandboxes_are_found_and_stopped_by_name_and_labels(client):
    wanted = [("a", "1"), ("a", "2"), ("b", "1"), ("b", "2")]
    a1, a2, b1, b2 = await asyncio.gather(
        *(client.run_container(DSecContainerRunArgs(name=n, labels={"k": v})) for n, v in wanted)
    )

    async def found(**filters):
        return {sandbox.id for sandbox in await client.list_sandboxes(**filters)}

    assert await found(name="a") == {a1.id, a2.id}
    assert await found(name="b", labels={"k": "2"}) == {b2.id}
    assert await client.stop(labels={"k": "1"}) == 2
    assert await client.stop([a2], b1.id) == 1
    assert await found() == {b2.id}


async def test_stop_never_takes_everything(client, sandbox):
    for nothing in ({}, {"name": ""}, {"labels": {}}, {"name": None}):
        with pytest.raises(InvalidRequest):
            await client.stop(**nothing)
    assert await client.stop([]) == await client.stop([], name="x") == 0
    assert await sandbox.state() is State.RUNNING


async def test_attach_waits_for_a_batch_task_and_leaves_it_running(cluster, client):
    job = cluster.submit("--hold --image host --wrap 'touch /began; sleep 600'")
    with pytest.raises(TimeoutError, match="Held"):
        await client.attach(job, timeout=0.01)
    attaching = asyncio.create_task(client.attach(job))
    await asyncio.to_thread(cluster.run, f"dctl release {job}")
    async with await attaching as sandbox:
        await eventually(lambda: succeeds(sandbox, "[ -e /began ]"))
        with pytest.raises(Conflict, match="batch task"):
            await sandbox.stop()
    assert await sandbox.state() is State.RUNNING


async def test_a_handle_never_reaches_a_later_attempt(cluster, client):
    job = cluster.submit("--image host --wrap 'sleep 600'")
    sandbox = await client.attach(job)
    cluster.run(f"dctl requeue {job}")
    await eventually(lambda: cluster.tasks(job)[0]["attempts"] == 2)
    assert await succeeds(await client.attach(job), "true")
    await sandbox.state()
    with pytest.raises(SandboxEnded, match="requeued"):
        await sandbox.run_shell("true")


async def test_attach_says_why_there_is_no_sandbox(cluster, client):
    array = cluster.submit("--array 0-1 --wrap true --image host")
    cluster.wait(array)
    for task, error, message in [
        (array, InvalidRequest, "is an array"),
        (f"{array}_[0-1]", InvalidRequest, "not one task"),
        (f"{array}_5", NotFound, "no task"),
        (999_999, NotFound, "no job"),
        (f"{array}_1", SandboxEnded, "COMPLETED"),
    ]:
        with pytest.raises(error, match=message):
            await client.attach(task)
