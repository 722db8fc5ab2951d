"""Single calls, with and without root."""

import asyncio
from contextlib import suppress

import pytest

from libdsec import DSecFnCallArgs as Args
from libdsec import InvalidRequest, LimitExceeded, Starved
from tests.support.features import require
from tests.support.waiting import scaled

pytestmark = pytest.mark.kernel

C_SUM = 'int main() { int a, b; scanf("%d %d", &a, &b); printf("%d\\n", a + b); }'
SUM = {
    "python": "print(sum(map(int, input().split())))",
    "shell": "read a b; echo $((a + b))",
    "c": f"#include <stdio.h>\n{C_SUM}",
    "c++": f"#include <cstdio>\nusing namespace std;\n{C_SUM}",
}
# All that a call could find of an earlier one.
LOOK = """import builtins, os, random, signal, socket, sys
socket.socket().bind(("127.0.0.1", 8000))
print(
    {int(pid) for pid in os.listdir("/proc") if pid.isdecimal()} == {1, os.getppid(), os.getpid()},
    [os.listdir(folder) for folder in ("/tmp", "/dev/shm", "/run/dsec")],
    len("abc"), hasattr(builtins, "left"), "left" in sys.modules, os.environ.get("LEFT"),
    os.getcwd(), os.umask(0), os.nice(0), signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
    os.listdir("/proc/self/fd"), open("/proc/sysvipc/shm").read().count("\\n"),
)
print(random.getrandbits(64))
"""
GUARD = 'import os; assert os.getuid() == 65534 and os.uname().nodename == "sandbox"\n'
MISCHIEF = {
    "files": """
for folder in "/tmp", "/dev/shm", "/run/dsec":
    os.makedirs(f"{folder}/a/b"); open(f"{folder}/a/b/c", "w").write("x")
    os.symlink("/usr", f"{folder}/link"); os.chmod(f"{folder}/a", 0)
for _ in range(3000): os.mkdir("d"); os.chdir("d")""",
    "daemons": """import time
for _ in range(3):
    if not os.fork():
        os.setsid()
        while True:
            if os.fork(): os._exit(0)
            open("/tmp/again", "w")""",
    "builtins": """import builtins, random, signal, sys
builtins.len, builtins.left, sys.modules["left"], os.environ["LEFT"] = abs, 1, sys, "1"
random.seed(1); os.chdir("/usr"); os.umask(0o777); os.nice(5)
signal.signal(signal.SIGTERM, signal.SIG_IGN)""",
    "signals": """from contextlib import suppress
for pid in os.getppid(), 1, -1:
    for number in 2, 9, 19:
        with suppress(OSError): os.kill(pid, number)""",
    "a crash": "import ctypes; ctypes.string_at(0)",
    "a hang": "while True: pass",
    "a stop": "os.kill(os.getpid(), 19)",
    "a fork bomb": """while True:
    try: os.fork()
    except OSError: break""",
    "a connection": """import socket
server = socket.create_server(("127.0.0.1", 8000))
client = socket.create_connection(("127.0.0.1", 8000))
server.accept()[0].close(); client.close()""",
    "shared memory": "import ctypes; ctypes.CDLL(None).shmget(7, 4096, 0o1666)",
}


@pytest.fixture
def call(node, on_node):
    require(node, "subordinate ids")
    return lambda code, **args: on_node.call(Args(code=code, **{"timeout": scaled(30)} | args))


@pytest.mark.parametrize("language", SUM)
async def test_each_language_runs_against_many_inputs(call, on_node, language):
    assert (await call(SUM[language], language=language, stdin="1 2")).stdout == "3\n"
    args = Args(code=SUM[language], language=language, timeout=scaled(30))
    results = await on_node.call_many(args, [f"{n} {n}\n" for n in range(20)])
    assert [result.stdout for result in results] == [f"{2 * n}\n" for n in range(20)]


async def test_a_program_is_compiled_once_with_more_memory_than_it_runs_in(call, on_node):
    code = '#include <cstdio>\n#include "n.h"\nint main() { std::printf("%d %s", N, BUILT); }'
    header = "#define N 7\n#include <map>\n#define BUILT __TIME__\n"
    args = Args(code=code, language="cpp", files={"n.h": header}, memory_limit_mb=8, max_workers=1)
    (said,) = {result.stdout for result in await on_node.call_many(args, [""] * 5)}
    assert said.startswith("7 ")


async def test_a_compiled_program_may_use_its_memory_as_stack(call):
    code = "int main() { volatile char deep[50 << 20]; deep[0] = 3; return deep[0]; }"
    assert (await call(code, language="c")).exit_code == 3


async def test_a_compile_error_is_told_from_a_failure(call):
    broken, failing = [
        await call(f"int main() {{ {body} }}", language="c") for body in ("x;", "return 1;")
    ]
    assert (broken.compile_failed, "undeclared" in broken.stderr) == (True, True)
    assert (failing.compile_failed, failing.exit_code) == (False, 1)


@pytest.mark.parametrize(
    "code",
    [
        "import sys; print(__name__, __file__, sys.argv, sys.path[0], sorted(sys.stdin))",
        "import helper.deep; print(helper.deep.x, open('/dev/stdin').read())",
        "def f(): 1 / 0\nf()",
        "def f(:",
        "import ctypes; ctypes.CDLL(None).puts(b'from C')",
        "import sys; input(); sys.stdin.seek(0); print(input(), __builtins__.len('ab'))",
        "print('HOME=/tmp' in open('/proc/self/environ').read())",
        "raise SystemExit('why')",
        "import sys; sys.exit(259)",
        "import atexit; atexit.register(print, 'last')",
        "import threading; threading.Timer(0.1, print, ['late']).start()",
        "class A:\n    def __del__(self): print(word)\nword, a = 'gone', A()",
        "f = open('/dev/stdout', 'w'); f.write('never closed')",
        "import sys; print('é'); sys.stdout.close()",
        "import multiprocessing as m\ndef f(x): return -x\nprint(m.Pool(2).map(f, [1, 2]))",
        "# coding: latin-1\nx: int = 1; print(__annotations__, 'é')",
    ],
)
async def test_a_warm_call_does_what_a_new_interpreter_does(call, code):
    given = {"stdin": "b\na\n", "files": {"helper/deep.py": "x = 5"}, "args": ["one", ""]}
    warm = await call(code, **given)
    given["files"]["main.py"] = code
    cold = await call('exec python3 /tmp/main.py "$@"', language="shell", **given)
    assert (warm.exit_code, warm.stdout, warm.stderr) == (cold.exit_code, cold.stdout, cold.stderr)


@pytest.mark.parametrize("count", [50, pytest.param(1000, marks=pytest.mark.slow)])
async def test_no_mischief_changes_the_next_calls(call, count):
    async def look():
        result = await call(LOOK, max_workers=1)
        assert result.exit_code == 0, result.stderr
        return result.stdout.splitlines()

    clean, seed = await look()
    assert clean.startswith("True [['main.py'], [], []] 3 False False None /tmp")
    seeds = {seed}
    for name, code in MISCHIEF.items():
        hangs = name in ("a hang", "a stop")
        expected = {"a crash": 139, "a hang": 137, "a stop": 137}.get(name, 0)
        # On a busy host the loop is killed all the same, but not blamed.
        with suppress(*[Starved] if name == "a hang" else []):
            result = await call(GUARD + code, max_workers=1, timeout=0.5 if hangs else scaled(60))
            assert (result.exit_code, result.timed_out) == (expected, hangs), (name, result.stderr)
        seen, seed = await look()
        assert seen == clean, name
        seeds.add(seed)
    count = count if scaled(1) == 1 else 20
    for seen, seed in await asyncio.gather(*(look() for _ in range(count))):
        assert seen == clean
        seeds.add(seed)
    assert len(seeds) == 1 + len(MISCHIEF) + count


async def test_a_call_can_change_neither_the_stack_nor_the_interpreter(call):
    attempts = """touch /new /var/tmp/new /usr/local/new /workspace/new /dev/new; chmod 700 /tmp
        for pid in $(cd /proc; echo [0-9]*); do [ $pid -ge $$ ] || cat /proc/$pid/environ; done"""
    await call("pass", max_workers=1)
    result = await call(attempts, language="shell", max_workers=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 8)
    assert (
        "nosuid"
        in (
            await call("grep ' /usr ' /proc/mounts || grep ' / ' /proc/mounts", language="sh")
        ).stdout
    )


async def test_preloaded_modules_are_there_with_a_new_seed_each_time(call):
    code = "import sys; print(sys.modules['numpy'].random.randint(2**62))"
    results = [await call(code, preload=["numpy", "numpy.random"], max_workers=1) for _ in range(3)]
    assert len({int(result.stdout) for result in results}) == 3


@pytest.mark.parametrize(
    "greed",
    [
        "x = bytearray(b'x') * 2**28",
        "[open(f, 'wb').writelines([bytes(2**20)] * 60) for f in ('/tmp/a', '/dev/shm/a')]",
    ],
)
async def test_a_call_has_its_own_memory(node, call, greed):
    require(node, "a memory cgroup")
    limits = {"memory_limit_mb": 64, "max_workers": 1}
    assert (await call(greed, **limits)).oom_killed
    result = await call("x = bytearray(b'x') * 2**25", **limits)
    assert (result.exit_code, result.oom_killed) == (0, False)


async def test_output_keeps_its_head_and_tail(call):
    result = await call("print('a' * 10**6 + 'z')", output_limit_bytes=6)
    assert (result.stdout, result.truncated) == ("aaaaz\n", True)
    big = await call("import sys; print(sys.stdin.read(), end='')", stdin="x" * (5 << 20))
    assert (len(big.stdout), big.truncated) == (5 << 20, False)


async def test_loading_outlasts_a_cancel_and_never_sees_a_calls_files(node, call):
    node.write("slow.py", "import time; time.sleep(1); import colorsys; who = colorsys.__file__")
    pool = {"workspace": node.folder, "env": {"PYTHONPATH": "/workspace"}, "preload": "slow"}
    await call(":", language="shell", max_workers=1, **pool)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.3):
            await call("pass", max_workers=1, **pool)
    planted = {"colorsys.py": "raise SystemExit"}
    assert (
        await call("sleep 1; ls", language="shell", files=planted, max_workers=1, **pool)
    ).stdout == "colorsys.py\nmain.sh\n"
    assert (await call("import slow; print(slow.who)", max_workers=1, **pool)).stdout[:4] == "/usr"


async def test_paths_to_hide_may_come_from_a_generator(call):
    code = '#include <stdio.h>\nint main() { return !fopen("/etc/passwd", "r"); }'
    assert (await call(code, language="c", hide=iter(["/etc/passwd"]))).exit_code == 1


async def test_a_call_that_is_cancelled_makes_way(call):
    await call("pass", max_workers=1)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2):
            await call("while True: pass", timeout=None, max_workers=1)
    assert (await call("print(1)", max_workers=1)).stdout == "1\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"language": "cobol"}, "the languages are c, cpp, python, shell"),
        ({"preload": "nunpy"}, "can't load nunpy: ModuleNotFoundError"),
        ({"preload": "a b"}, "not a module's name"),
        ({"files": {"../x": ""}}, "relative path"),
        ({"files": {"/x": ""}}, "relative path"),
        ({"files": {"main.py": ""}}, "the code itself"),
        ({"files": {"a": "", "a/b": ""}}, "Not a directory"),
        ({"language": "c", "env": {"PATH": "/nowhere"}}, "can't run cc"),
        ({"env": {"PATH": "/nowhere"}}, "python3 can't start"),
        ({"stdin": bytes(13 << 20)}, "the limit is 12M"),
        ({"timeout": 0}, "positive number"),
        ({"memory_limit_mb": 2**29}, "no node could ever"),
    ],
)
async def test_a_mistake_is_an_error_that_names_it(call, args, cause):
    with pytest.raises((InvalidRequest, LimitExceeded), match=cause):
        await call("pass", **args)
