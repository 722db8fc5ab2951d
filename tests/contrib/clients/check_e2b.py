"""Run by `test_e2b.py`, where E2B's client is installed and its variables name the gateway."""

import asyncio
import io
import random
import time

import e2b
import pytest
from e2b import AsyncSandbox, FileType, PtySize, Sandbox, SandboxQuery


@pytest.fixture
def sandbox():
    with Sandbox.create(envs={"OWN": "sandbox's"}) as sandbox:
        yield sandbox


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_commands_run(sandbox):
    said = sandbox.commands.run('echo "$OWN $MORE $PWD é"; echo no >&2', envs={"MORE": "call's"})
    assert (said.stdout, said.stderr) == ("sandbox's call's /home/user é\n", "no\n")
    assert sandbox.commands.run("pwd; id -un; cat", cwd="/tmp", user="nobody").stdout == (
        "/tmp\nnobody\n"
    )
    assert sandbox.commands.run("seq 2000000").stdout.split() == [str(n) for n in range(1, 2000001)]
    assert sandbox.commands.run("sleep 100 & echo left").stdout == "left\n"
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("echo why >&2; exit 7")
    assert (failed.value.exit_code, failed.value.stderr) == (7, "why\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        sandbox.commands.run("true", cwd="/missing")
    with pytest.raises(e2b.InvalidArgumentException, match="no user 'ghost'"):
        sandbox.commands.run("true", user="ghost")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 100", timeout=1)
    until(lambda: not sandbox.commands.list())


def test_output_comes_while_the_command_runs(sandbox):
    running = sandbox.commands.run("echo $$; read a; echo $a; cat", background=True, stdin=True)
    pieces = iter(running)
    assert next(pieces)[0] == f"{running.pid}\n"
    sandbox.commands.send_stdin(running.pid, "one\n")
    assert next(pieces)[0] == "one\n"
    sandbox.commands.stream_input(running.pid, ["tw", "o"])
    running.close_stdin()
    assert "".join(piece[0] for piece in pieces) == "two"


def test_another_client_reconnects_to_a_sandbox_and_its_process(sandbox):
    first = sandbox.commands.run("read a; echo got $a", background=True, stdin=True)
    first.disconnect()
    again = Sandbox.connect(sandbox.sandbox_id)
    (listed,) = again.commands.list()
    assert (listed.pid, listed.args[-1]) == (first.pid, "read a; echo got $a")
    second = again.commands.connect(first.pid)
    second.send_stdin("it\n")
    assert second.wait().stdout == "got it\n"

    sleeper = again.commands.run("sleep 100", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    assert not sleeper.kill()


def test_without_internet_access_there_is_no_way_out(sandbox):
    count = "grep -c : /proc/net/dev"
    with Sandbox.create(allow_internet_access=False) as closed:
        assert int(closed.commands.run(count).stdout) < int(sandbox.commands.run(count).stdout)
        assert closed.commands.run("ip route").stdout == ""


def test_a_terminal_works(sandbox):
    terminal, seen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=seen.append)
    assert b"30 100" in b"".join(seen)


def test_files_move(sandbox):
    files, data = sandbox.files, random.Random(1).randbytes(20 * 2**20)
    odd = '/tmp/a "b"; $(c)\\é'
    assert files.write("deep/er/note", "é\r\n").path == "/home/user/deep/er/note"
    assert files.read("/home/user/deep/er/note") == "é\r\n"
    files.write_files([{"path": odd, "data": "odd"}, {"path": "/tmp/empty", "data": b""}])
    assert (files.read(odd), files.read("/tmp/empty")) == ("odd", "")
    files.write("~/parts", data)
    files.write("/tmp/streamed", io.BytesIO(data), gzip=True)
    assert files.read("/root/parts", format="bytes") == data
    assert b"".join(files.read("/tmp/streamed", format="stream")) == data

    assert (files.make_dir("new/folder"), files.make_dir("new/folder")) == (True, False)
    moved = files.rename("deep/er/note", "new/other/note")
    assert (moved.path, moved.size, moved.owner) == ("/home/user/new/other/note", 4, "root")
    sandbox.commands.run("ln -s other new/link")
    assert [(e.name, e.type) for e in files.list("new", depth=2)] == [
        ("folder", FileType.DIR),
        ("link", FileType.SYMLINK),
        ("other", FileType.DIR),
        ("note", FileType.FILE),
    ]
    files.remove("new")
    assert (files.exists("new"), files.exists("deep"), files.exists("/tmp/empty/x")) == (
        False,
        True,
        False,
    )


def test_file_errors_are_the_clients_own(sandbox):
    files = sandbox.files
    for call in (files.read, files.list, files.get_info, lambda path: files.rename(path, "b")):
        with pytest.raises(e2b.FileNotFoundException):
            call("/missing")
    for call in (files.read, lambda path: files.write(path, "x")):
        with pytest.raises(e2b.InvalidArgumentException, match="Is a directory"):
            call("/tmp")
    with pytest.raises(e2b.InvalidArgumentException, match="Not a directory"):
        files.make_dir("/etc/passwd")
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        files.write("/etc/passwd", "x", user="nobody")


def test_sandboxes_are_listed_and_killed():
    made = [Sandbox.create(metadata={"run": "a&b %", "n": str(n)}) for n in range(3)]
    pages, found = Sandbox.list(SandboxQuery(metadata={"run": "a&b %"}), limit=2), []
    while pages.has_next:
        found.append([info.metadata["n"] for info in pages.next_items()])
    assert found == [["2", "1"], ["0"]]
    assert Sandbox.list(SandboxQuery(metadata={"run": "other"})).next_items() == []
    assert [each.kill() for each in (*made, made[0])] == [True, True, True, False]
    assert not made[0].is_running()
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(made[0].sandbox_id)
    with pytest.raises(e2b.SandboxNotRunningException):
        made[0].commands.run("true")


def test_a_pause_keeps_processes_and_a_timeout_ends_them(sandbox):
    sleeper = sandbox.commands.run("sleep 100", background=True, timeout=0)
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert sandbox.get_info().state == "paused"
    sandbox.connect(timeout=1000)
    sandbox.commands.run(f"kill -0 {sleeper.pid}")
    assert sandbox.get_info().end_at.timestamp() > time.time() + 600
    sandbox.set_timeout(1)
    with pytest.raises(e2b.SandboxException):
        sleeper.wait()
    until(lambda: not sandbox.is_running())

    with Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True}) as dozy:
        until(lambda: dozy.get_info().state == "paused")
        assert dozy.files.exists("/")


def test_a_snapshot_is_a_template_and_a_key_makes_one_sandbox(sandbox):
    sandbox.files.write("/opt/kept", "yes")
    template = sandbox.create_snapshot().snapshot_id
    with Sandbox.create(template, idempotency_key="once") as copy:
        assert copy.files.read("/opt/kept") == "yes"
        assert Sandbox.create(template, idempotency_key="once").sandbox_id == copy.sandbox_id


def test_what_is_not_supported_is_refused_by_name(sandbox):
    for name, call in {
        "metrics": sandbox.get_metrics,
        "fork": sandbox.fork,
        "snapshots": sandbox.list_snapshots().next_items,
        "CreateWatcher": lambda: sandbox.files.watch_dir("/tmp"),
        "network": lambda: Sandbox.create(network={"allow_out": ["192.0.2.1"]}),
        "volume_mounts": lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
        "drops memory": lambda: sandbox.pause(mode="filesystem"),
        "reboot": lambda: sandbox.connect(on_resume="reboot"),
    }.items():
        with pytest.raises(e2b.SandboxException, match=f"does not support .*{name}"):
            call()
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="wrong")


async def test_the_async_client_runs_streams_moves_files_and_reconnects():
    async with await AsyncSandbox.create() as sandbox:
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(20)))
        assert [int(result.stdout) for result in results] == list(range(20))
        await sandbox.files.write("/tmp/a", b"\xff\0")

        pieces = asyncio.Queue()
        running = await sandbox.commands.run(
            "echo ready; read a; echo $a", background=True, stdin=True, on_stdout=pieces.put_nowait
        )
        assert await pieces.get() == "ready\n"
        await running.disconnect()
        await sandbox.pause()

        again = await AsyncSandbox.connect(sandbox.sandbox_id)
        assert await again.files.read("/tmp/a", format="bytes") == b"\xff\0"
        found = await again.commands.connect(running.pid)
        await again.commands.send_stdin(running.pid, "later\n")
        assert (await found.wait()).stdout == "later\n"
        assert len(await AsyncSandbox.list().next_items()) == 1


async def test_the_async_client_is_refused_by_name():
    async with await AsyncSandbox.create() as sandbox:
        with pytest.raises(e2b.SandboxException, match=r"does not support .*WatchDir"):
            await sandbox.files.watch_dir("/tmp", on_event=print)
