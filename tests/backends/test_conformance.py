"""What every backend's sandboxes do with commands and files. A new backend joins `BACKENDS`."""

import asyncio
import os
import signal
from contextlib import suppress
from functools import partial

import pytest

from dsec.machine import find_program
from libdsec import (
    Conflict,
    DSecClient,
    DSecError,
    InvalidRequest,
    LimitExceeded,
    State,
)
from tests.backends.images import start
from tests.backends.machines import need_machines, start_microvm, start_vm
from tests.support.features import has, require
from tests.support.waiting import scaled

pytestmark = pytest.mark.kernel

# What is destructive runs only after this.
INSIDE = '[ "$(cat /proc/1/comm)$(hostname)" = dsec-agentsandbox ] || exit 99; '
MACHINE = [pytest.mark.machine, pytest.mark.long_form, pytest.mark.timeout(600)]
HAS_FIRECRACKER = bool(find_program("firecracker")) and os.path.exists("/dev/kvm")
NEEDS_KVM = pytest.mark.skipif(not HAS_FIRECRACKER, reason="this host has no KVM for Firecracker")
# How each starts a sandbox, and the fixture of its cluster.
BACKENDS = {
    "container": (start, "cluster", []),
    "rootless": (start, "rootless_cluster", []),
    "microvm": (start_microvm, "cluster", MACHINE),
    "firecracker": (start_microvm, "firecracker_cluster", [pytest.mark.machine, NEEDS_KVM]),
    "vm": (start_vm, "vm_cluster", MACHINE),
}


@pytest.fixture(params=[pytest.param(name, marks=each[2]) for name, each in BACKENDS.items()])
def backend(request):
    return request.param


@pytest.fixture
def vm_cluster(cluster, disk_image):
    return cluster


@pytest.fixture
def firecracker_cluster(new_cluster, monkeypatch):
    monkeypatch.setenv("DSEC_VM_ACCEL", "kvm")
    return new_cluster(config='vm.monitor = "firecracker"')


@pytest.fixture
def node(request, backend):
    cluster = request.getfixturevalue(BACKENDS[backend][1])
    if request.node.get_closest_marker("machine"):
        need_machines(cluster)
    return cluster


@pytest.fixture
def moment_s(request):
    """Enough for a shell to start, which by emulation takes far longer."""
    return scaled(5 if request.node.get_closest_marker("machine") else 0.5)


@pytest.fixture
async def new_sandbox(backend, node):
    async with DSecClient(node.url) as client:
        yield partial(BACKENDS[backend][0], client)


@pytest.fixture
async def sandbox(new_sandbox):
    async with await new_sandbox(memory_limit_mb=256) as sandbox:
        yield sandbox


async def running(sandbox, name):
    """How many have this name, counted without starting any. The dying have no namespaces."""
    matches = 'read c < $p/comm && [ $c = "$N" ] && [ -e $p/ns/net ]'
    count = f"n=0; for p in /proc/[0-9]*; do {matches} && n=$((n+1)); done"
    return int((await sandbox.run_shell(f"{count}; echo $n", env={"N": name})).stdout)


@pytest.mark.short_form("microvm", "vm")
async def test_a_command_gives_its_code_and_both_streams(sandbox):
    result = await sandbox.run_shell(
        "cat; echo $A $PWD >&2; exit 3", stdin="in", cwd="/usr", env={"A": "a"}
    )
    assert (result.exit_code, result.stdout, result.stderr) == (3, "in", "a /usr\n")
    assert (result.timed_out, result.oom_killed, result.truncated) == (False, False, False)


async def test_what_cannot_be_executed_is_a_result(sandbox):
    assert (await sandbox.exec(["no-such-program"])).exit_code == 127
    result = await sandbox.run_shell("true", cwd="/no/such/folder")
    assert (result.exit_code, "/no/such/folder" in result.stderr) == (126, True)


async def test_a_script_may_be_longer_than_an_argument(sandbox):
    text = "é'$(x)\\\n" * 100_000
    result = await sandbox.run_shell(f"cat <<'END'\n{text}END\nls /run/dsec")
    assert result.stdout == text


async def test_a_background_process_does_not_hold_up_its_command_and_lives_on(sandbox):
    talker = "(until [ -e /go ]; do sleep 0.01; done; seq 100000 && exec tail -f /dev/null) &"
    assert (await sandbox.run_shell(f"{talker} echo started")).stdout == "started\n"
    await sandbox.write_file("/go", "")
    while not await running(sandbox, "tail"):
        await asyncio.sleep(0.01)
    assert await running(sandbox, "seq") == 0


async def test_cat_sees_the_end_of_its_input(sandbox):
    assert (await sandbox.run_shell("cat")).exit_code == 0


async def test_a_timeout_kills_all_that_the_command_started_and_nothing_else(sandbox, moment_s):
    await sandbox.run_shell("setsid tail -f /dev/null &")
    script = "echo so far; (setsid sleep 600 &); setsid nohup sh -c 'sleep 600 & exit' & sleep 600"
    result = await sandbox.run_shell(script, timeout=moment_s)
    assert (result.timed_out, result.stdout) == (True, "so far\n")
    assert (await running(sandbox, "sleep"), await running(sandbox, "tail")) == (0, 1)


@pytest.mark.short_form("microvm")
async def test_bytes_are_exact_and_text_never_raises(sandbox):
    result = await sandbox.run_shell(r"printf '\xff\xfe\xc3'; sleep 0.05; printf '\xa9\0'")
    assert (result.stdout_bytes, result.stdout) == (b"\xff\xfe\xc3\xa9\0", "\ufffd\ufffdé\0")


async def test_no_line_is_lost_when_a_command_exits_at_once(sandbox):
    result = await sandbox.run_shell("exec seq 1000000")
    assert not result.truncated
    assert result.stdout == "".join(f"{number}\n" for number in range(1, 1000001))


async def test_endless_output_keeps_its_head_and_tail_in_flat_memory(sandbox):
    result = await sandbox.run_shell("echo first; yes | head -c 300M; echo last")
    assert (result.truncated, len(result.stdout_bytes)) == (True, 8 << 20)
    assert (result.stdout[:8], result.stdout[-7:]) == ("first\ny\n", "y\nlast\n")
    peak_kib = await sandbox.run_shell("awk '/VmHWM/ {print $2}' /proc/1/status")
    assert int(peak_kib.stdout) < 32 << 10


async def test_a_command_that_takes_all_the_memory_dies_alone(node, sandbox, new_sandbox):
    neighbour = await new_sandbox()
    await sandbox.run_shell("sleep 600 &")
    result = await sandbox.exec(["python3", "-c", "b = b'x' * (1 << 30)"])
    assert (result.exit_code != 0, result.oom_killed) == (True, has(node, "a memory cgroup"))
    assert await running(sandbox, "sleep") == 1
    after = await sandbox.run_shell("false")
    assert (after.exit_code, after.oom_killed) == (1, False)
    assert (await neighbour.run_shell("echo here")).stdout == "here\n"


@pytest.mark.alone
async def test_a_fork_bomb_is_ended_by_its_timeout(new_sandbox, moment_s):
    sandbox = await new_sandbox(memory_limit_mb=2048)
    bomb = f"{INSIDE} f() {{ f | f & }}; f; while :; do :; done"
    result = await sandbox.run_shell(bomb, timeout=6 * moment_s)
    assert result.timed_out
    assert await running(sandbox, "bash") == 1


async def test_the_agent_outlives_killing_everything_and_wrecking_the_shell(node, sandbox):
    await sandbox.run_shell(f"{INSIDE} kill -9 1 -1; kill -9 0")
    assert (await sandbox.run_shell("echo alive")).stdout == "alive\n"
    require(node, "idmapped mounts")
    await sandbox.run_shell(
        f"{INSIDE} rm /bin/bash; printf '#!/bin/sh\\nexit 9' > /bin/bash; chmod +x /bin/bash"
    )
    assert (await sandbox.run_shell("true")).exit_code == 9
    await sandbox.exec(["sh", "-c", f"{INSIDE} rm /bin/bash"])
    assert (await sandbox.run_shell("echo ${BASH_VERSION-none}")).stdout == "none\n"
    await sandbox.exec(["sh", "-c", f"{INSIDE} rm -rf /bin /lib /lib64 /run/dsec/*"])
    assert (await sandbox.run_shell("true")).exit_code == 127
    await sandbox.write_file("/new/file", b"still")
    assert await sandbox.read_file("/new/file") == b"still"


async def test_programs_are_told_their_share_of_the_cpus(new_sandbox):
    sandbox = await new_sandbox(cpu_cores_limit=1)
    assert (await sandbox.run_shell("nproc")).stdout == "1\n"


async def test_it_works_as_a_normal_machine(sandbox):
    program = """if True:
        import multiprocessing, os, pty, socket
        from multiprocessing import shared_memory
        with multiprocessing.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        shared_memory.SharedMemory(create=True, size=4096).unlink()
        assert os.isatty(pty.openpty()[1])
        with socket.create_server(("localhost", 80)):
            socket.create_connection(("localhost", 80))
        os.system("bash -c 'cat <(echo fd) /dev/stdin > /dev/stdout'")"""
    result = await sandbox.exec(["python3", "-c", program], stdin="in")
    assert (result.stdout, result.stderr) == ("fd\nin", "")


async def test_another_user_has_a_home_and_can_use_sudo(node, sandbox):
    require(node, "idmapped mounts")
    setup = "useradd -m -G users dev && echo 'dev ALL=(ALL) NOPASSWD: ALL' >> /etc/sudoers"
    assert (await sandbox.run_shell(setup)).exit_code == 0
    script = "id -Gn; echo $HOME > /dev/stdout; touch /etc/x 2>/dev/null || sudo id -u"
    result = await sandbox.run_shell(script, user="dev")
    assert (result.stdout, result.stderr) == ("dev users\n/home/dev\n0\n", "")


async def test_a_user_that_cannot_be_had_is_an_error_and_never_root(node, sandbox):
    with pytest.raises(InvalidRequest, match="no user 'ghost'"):
        await sandbox.run_shell("id", user="ghost")
    if has(node, "subordinate ids"):
        assert (await sandbox.run_shell("id -u", user=1234)).stdout == "1234\n"
    else:
        with pytest.raises(DSecError, match="subuid"):
            await sandbox.run_shell("id -u", user=1234)


async def test_a_key_runs_its_command_once_even_while_that_is_under_way(sandbox):
    script = "echo x >> /count; until [ -e /go ]; do sleep 0.01; done; wc -l < /count"
    calls = [asyncio.create_task(sandbox.run_shell(script, key="step")) for _ in range(3)]
    await sandbox.run_shell("until [ -e /count ]; do :; done; touch /go")
    results = [*await asyncio.gather(*calls), await sandbox.run_shell(script, key="step")]
    assert [result.stdout for result in results] == ["1\n"] * 4
    assert [entry.exit_code for entry in await sandbox.history() if entry.key == "step"] == [0]


async def test_a_key_whose_result_was_dropped_is_still_not_run_again(sandbox):
    big = "echo x >> /count; head -c 8M /dev/zero; head -c 8M /dev/zero >&2"
    for number in range(5):
        await sandbox.run_shell(big, key=f"big {number}")
    with pytest.raises(Conflict, match="no longer kept"):
        await sandbox.run_shell(big, key="big 0")
    assert len((await sandbox.run_shell(big, key="big 4")).stderr_bytes) == 8 << 20
    assert await sandbox.read_file("/count") == b"x\n" * 5


async def test_hundreds_of_commands_at_once_each_get_their_own_answer(sandbox):
    results = await asyncio.gather(*(sandbox.exec(["echo", str(n)]) for n in range(300)))
    assert [int(result.stdout) for result in results] == list(range(300))


@pytest.fixture(params=["bash", "sh"])
async def shell(request, node, sandbox):
    if request.param == "sh":
        require(node, "idmapped mounts")
        await sandbox.run_shell(f"{INSIDE} rm /bin/bash")
    async with await sandbox.open_shell() as shell:
        yield shell


async def test_a_shell_keeps_its_state_and_adds_nothing_to_the_output(shell):
    steps = [
        ("cd /usr; A='it'\"'\"'s !'; f() { echo $A $PWD; }; PS1='(venv) '; sleep 0.01 &", 0, ""),
        ("wait; f; cat; false", 1, "it's ! /usr\n"),
        ("cat <<END\nEND2\nEND\nprintf no-newline # comment", 0, "END2\nno-newline"),
        ("", 0, ""),
    ]
    for script, code, stdout in steps:
        result = await shell.run(script)
        assert (result.exit_code, result.stdout, result.stderr) == (code, stdout, "")


@pytest.mark.parametrize(
    "mistake", ["echo 'open", "if then", "echo ${NOPE?}", "return 4", ". /none"]
)
async def test_a_mistake_ends_one_command_and_not_the_shell(shell, mistake):
    await shell.run("A=kept")
    assert (await shell.run(mistake)).exit_code != 0
    assert (await shell.run("echo $A")).stdout == "kept\n"


@pytest.mark.parametrize(
    "endless",
    [
        "setsid sleep 600 & sleep 600",
        pytest.param("f() { while :; do :; done; }; f", marks=pytest.mark.alone),
        "while :; do sh -c 'trap \"\" INT; sleep 600'; done",
        "sleep 600 | sleep 600 & wait",
    ],
)
async def test_a_timeout_in_a_shell_keeps_the_shell_and_its_earlier_jobs(
    sandbox, shell, endless, moment_s
):
    await shell.run("A=kept; tail -f /dev/null &")
    result = await shell.run(f"echo so far; {endless}; A=lost", timeout=moment_s)
    assert (result.timed_out, result.stdout, result.stderr) == (True, "so far\n", "")
    after = await shell.run("echo $A")
    assert (after.stdout, after.stderr) == ("kept\n", "")
    assert (await running(sandbox, "sleep"), await running(sandbox, "tail")) == (0, 1)


async def test_tracing_shows_only_the_users_commands(shell):
    await shell.run("set -x")
    assert (await shell.run(": traced")).stderr.lstrip("+") == " : traced\n"
    await shell.run("set +x")
    assert (await shell.run(": quiet")).stderr == ""


async def test_a_tilde_in_a_file_call_is_the_users_home(sandbox):
    await sandbox.write_file("~/note", "text")
    assert (await sandbox.run_shell("cat ~/note")).stdout == "text"


async def test_a_shell_runs_commands_in_order_until_it_exits(shell):
    results = await asyncio.gather(*(shell.run("n=$((n + 1)); echo $n") for _ in range(50)))
    assert [int(result.stdout) for result in results] == list(range(1, 51))
    last = await shell.run("echo bye; exit 7")
    assert (last.exit_code, last.stdout) == (7, "bye\n")
    with pytest.raises(Conflict, match="exited with code 7"):
        await shell.run("true")


async def test_a_started_process_streams_both_ways_without_loss(sandbox):
    data = os.urandom(1 << 20) * 24
    process = await sandbox.start(["cat"])

    async def feed():
        await process.write(data)
        await process.close_stdin()

    feeding = asyncio.create_task(feed())
    assert b"".join([piece async for piece in process.stdout]) == data
    await feeding
    assert (await process.wait()).exit_code == 0


async def test_a_started_process_takes_signals_and_needs_no_reader(sandbox):
    process = await sandbox.start(
        "trap 'yes | head -c 30M; exit 5' USR1; echo up; sleep 600 & wait"
    )
    assert await anext(process.stdout) == b"up\n"
    await process.signal(signal.SIGUSR1)
    result = await process.wait()
    assert (result.exit_code, result.truncated) == (5, True)


async def test_http_reaches_a_server_inside(sandbox):
    with pytest.raises(ConnectionRefusedError):
        await sandbox.http(8000, "GET", "/")
    page = os.urandom(3 << 20)
    await sandbox.write_file("/site/page", page)
    server = await sandbox.start("python3 -um http.server -d /site -b 127.0.0.1 8000")
    await anext(server.stdout)
    assert (await sandbox.http(8000, "GET", "/page")).body == page
    assert (await sandbox.http(8000, "GET", "/none")).status == 404


@pytest.mark.parametrize("path", ["/pipe", "/dev/zero", "/proc/self/maps", "/link", "/proc/1/exe"])
async def test_file_calls_neither_hang_nor_reach_the_agent_itself(sandbox, path):
    await sandbox.run_shell("mkfifo /pipe; ln -s /proc/self/mem /link")
    with pytest.raises(OSError, match=path):
        await sandbox.read_file(path)
    with pytest.raises(OSError, match=path):
        await sandbox.write_file(path, b"x")


async def test_a_forwarded_port_carries_any_bytes(sandbox):
    echo = """if True:
        import socket
        server = socket.create_server(("127.0.0.1", 7))
        print(flush=True)
        peer = server.accept()[0]
        while data := peer.recv(9999):
            peer.sendall(data)"""
    server, data = await sandbox.start(["python3", "-c", echo]), bytes(range(256)) * 999
    await anext(server.stdout)
    async with await sandbox.forward(7) as forward:
        reader, writer = await asyncio.open_connection("127.0.0.1", forward.port)
        writer.write(data)
        writer.write_eof()
        assert await reader.read() == data
        writer.close()
        assert (await server.wait()).exit_code == 0


async def test_an_idle_sandbox_stops_but_not_while_a_command_is_awaited(new_sandbox, moment_s):
    sandbox = await new_sandbox(ttl_running_stop=2 * moment_s)
    assert (await sandbox.run_shell(f"sleep {3 * moment_s}")).exit_code == 0
    while await sandbox.state() is State.RUNNING:
        await asyncio.sleep(0.05)
    assert await sandbox.state() is State.TIMEOUT


async def test_a_shell_command_that_is_cancelled_as_it_waits_never_runs(sandbox):
    shell = await sandbox.open_shell()
    first = asyncio.create_task(shell.run("until [ -e /go ]; do sleep 0.01; done"))
    second = asyncio.create_task(shell.run("touch /ran"))
    while len(await sandbox.history()) < 2:
        pass
    second.cancel()
    await asyncio.wait([second])
    await sandbox.run_shell("touch /go")
    await first
    assert (await shell.run("ls /ran")).stdout == ""


async def test_abandoned_and_oversized_calls_harm_no_other(sandbox):
    deaf = await sandbox.start(["sleep", "600"])
    for _ in range(40):
        with suppress(TimeoutError):
            await asyncio.wait_for(deaf.write(bytes(1 << 20)), 0.01)
    with pytest.raises(LimitExceeded):
        await (await sandbox.open_shell()).run("'" * (4 << 20))
    assert (await sandbox.run_shell("sleep 0.05; echo fine")).stdout == "fine\n"
