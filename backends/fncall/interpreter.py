"""The warm interpreter. It runs inside, on the image's Python, from 3.8 on.

Usage: python -c SOURCE ID [MODULE...]

It loads the modules, and forks for each call. Only the fork reads a call's settings and code, so
nothing of one call is in the memory of the next. `calls.c` is the other side.
"""

from __future__ import annotations

# Each module that is loaded makes every fork slower, so these are the bare ones.
import _io
import _socket
import atexit
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, NoReturn

_DESCRIPTOR_BYTES = 4 * 4
_FLUSH_FAILED = 120
_REHEARSAL = "/tmp/rehearsal.py"
_NO_FOLDER = "/dev/null"
_SET_DUMPABLE = 4
_TWISTER_BYTES = 624 * 4

try:
    _ctypes: Any = __import__("_ctypes")
    _libc = {name: _ctypes.dlsym(_ctypes.dlopen(None), name) for name in ("prctl", "fflush")}
except (ImportError, OSError):
    _libc = {}
_reseeds: list[Callable[[], object]] = []


def serve(user_id: int, modules: list[str]) -> NoReturn:
    agent, space = _socket.socket(fileno=os.dup(0)), _socket.CMSG_SPACE(_DESCRIPTOR_BYTES)
    # Python has taken its input for a socket, in which no call could seek.
    os.dup2(file := os.open(_REHEARSAL, os.O_RDWR | os.O_CREAT), 0)
    os.close(file)
    stdin = _io.open(0, "r", -1, sys.stdin.encoding, sys.stdin.errors, "\n", closefd=False)
    vars(sys).update(stdin=stdin, __stdin__=stdin)
    # Nothing is imported from the calls' folder.
    sys.path[0] = sys.path[0] or _NO_FOLDER
    for name in modules:
        __import__(name)
    find_generators()
    gc.collect()
    # Else a collection in a fork would write to every page, and so copy it.
    gc.freeze()
    rehearse()
    gc.freeze()
    print("\0ready", flush=True)
    while True:
        descriptors = memoryview(agent.recvmsg(1, space)[1][0][2]).cast("i")
        pid = os.fork()
        if not pid:
            try:
                agent.close()
                os._exit(run(enter(descriptors.tolist(), user_id), is_real=True))
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        _, status, used = os.wait4(pid, 0)
        agent.sendall(b"%d %d %d\n" % (status, 1e6 * (used[0] + used[1]), used[2]))


def find_generators() -> None:
    """The module `random` takes a new seed at a fork by itself."""
    if "torch" in sys.modules:
        _reseeds.append(sys.modules["torch"].default_generator.seed)
    if "numpy.random" not in sys.modules:
        return
    numpy = sys.modules["numpy.random"]
    generator: Any = getattr(numpy, "get_bit_generator", object)()
    if type(generator).__name__ != "MT19937":
        _reseeds.append(numpy.seed)
        return
    import ctypes  # NumPy has loaded it.

    # `seed` would add a sixth to a short call. Any bytes are a state of this generator.
    numpy.seed()
    state = (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address)
    _reseeds.append(lambda: setattr(state, "raw", os.urandom(_TWISTER_BYTES)))


def rehearse() -> None:
    """Most of a call's cost is the pages that it touches first. Here Python fills its caches."""
    path = sys.path[:]
    with open(_REHEARSAL, "wb") as script:
        script.write(
            b"import sys\ndef f(a): return [a for _ in 'a']\nprint(*f(1), file=sys.stderr)"
        )
    for _ in range(16):
        if "random" in sys.modules:
            sys.modules["random"].seed()
        settings, writer = os.pipe()
        os.write(writer, f"/\0{1}\0{_REHEARSAL}\0".encode())
        os.close(writer)
        run(enter([*map(os.dup, range(3)), settings], 0), is_real=False)
    sys.path[:] = path
    gc.collect()


def enter(descriptors: list[int], user_id: int) -> str:
    """Becomes what a new interpreter would be, and returns its script."""
    if user_id:
        os.setsid()
    os.setgroups(())
    os.setresgid(user_id, user_id, user_id)
    os.setresuid(user_id, user_id, user_id)
    call_libc("prctl", _SET_DUMPABLE, 1)  # Or its own files in /proc would be root's.
    folder, count, *words = os.fsdecode(read(descriptors.pop())).split("\0")[:-1]
    for stream, descriptor in enumerate(descriptors):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.chdir(folder)
    sys.argv[:] = words[: int(count)]
    for variable in words[int(count) :]:
        name, _, text = variable.partition("=")
        os.environ[name] = text
    if _NO_FOLDER in sys.path:
        sys.path[sys.path.index(_NO_FOLDER)] = sys.argv[0].rpartition("/")[0]
    for reseed in _reseeds:
        reseed()
    return sys.argv[0]


def call_libc(name: str, *arguments: int | None) -> None:
    if name in _libc:
        _ctypes.call_function(_libc[name], arguments)


def read(descriptor: int) -> bytes:
    with _io.FileIO(descriptor) as file:
        return file.readall()


def run(script: str, is_real: bool) -> int:
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__file__=script, __builtins__=sys.modules["builtins"])
    code = execute(main, script)
    # Python's own way out would take apart every module, which costs more than most calls do.
    try:
        if is_real:
            if "threading" in sys.modules:
                sys.modules["threading"]._shutdown()
            atexit._run_exitfuncs()
        flush_files()
        del main
        sys.modules.pop("__main__", None)
        gc.collect(2 if gc.get_objects(2) else 1)  # A full one also empties Python's free lists.
    finally:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            try:
                if stream and not getattr(stream, "closed", False):
                    stream.flush()
            except Exception:  # noqa: BLE001
                code = _FLUSH_FAILED
        call_libc("fflush", None)
    return code


def execute(main: ModuleType, script: str) -> int:
    try:
        exec(
            compile(read(os.open(script, os.O_RDONLY)), script, "exec", dont_inherit=True),
            vars(main),
        )
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return (end.code or 0) & 0xFF
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:  # noqa: BLE001
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def flush_files() -> None:
    """A collection might close a file before its buffer."""
    for each in gc.get_objects():
        if issubclass(type(each), _io._IOBase):
            try:  # noqa: SIM105
                each.flush()
            except Exception:  # noqa: BLE001
                pass


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:])
