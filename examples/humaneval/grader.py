#!/usr/bin/python3 -I
"""The task's script: grades the one completion in $DSEC_INPUT by its problem's tests.

The completion is hostile, so it runs in a child process that never holds the tests. The tests
run here, and their calls cross a pipe as plain data. The verdict is this process's exit code,
which the child can spoil but never turn into 0. $DSEC_RESULT says why.

It runs on the image's Python, with the standard library alone.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import sys

TYPE_CHECKING = False  # Importing typing would add a tenth to a task's time.
if TYPE_CHECKING:
    from typing import Any, NoReturn

# Python exits with 1 or 2, and a shell with 126 or 127, when the grader itself is broken.
WRONG_EXIT_CODE = 3
NOBODY = 65534
MAX_REPLY_BYTES = 16 << 20
MAX_REASON_CHARS = 300
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}

PR_SET_DUMPABLE = 4
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
libc = ctypes.CDLL(None, use_errno=True)


class Wrong(BaseException):
    """The completion gave no answer. No `except Exception` in a test can swallow this."""


def to_plain(value: Any) -> Any:
    """JSON that keeps a tuple apart from a list, and drops whatever a subclass overrides."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            items = value.items() if isinstance(value, dict) else value
            return [name, [to_plain(item) for item in items]]
    if hasattr(value, "__float__"):  # Fractions, decimals and NumPy's scalars.
        return float(value)
    raise TypeError(f"an object of type {type(value).__name__} is not plain data")


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        name, items = value
        return COLLECTIONS[name](from_plain(item) for item in items)
    return value


def run(source: str, file_name: str, names: dict[str, Any]) -> None:
    exec(compile(source, file_name, "exec", dont_inherit=True), names)


def checked(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def drop_privileges() -> None:
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    try:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    except OSError:
        # Root is the only user of a sandbox whose owner has no /etc/subuid range. The completion
        # can then kill the grader and write $DSEC_RESULT, and neither gives an exit code of 0.
        pass
    header, no_capabilities = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3), (ctypes.c_uint32 * 6)()
    checked(libc.capset(header, no_capabilities))


def serve(requests_fd: int, replies_fd: int) -> NoReturn:
    """The child: loads the program in the first request, then calls it for each other one."""
    with open(requests_fd, "rb") as requests, open(replies_fd, "wb") as replies:

        def reply(error: str | None, value: Any = None) -> None:
            sys.stdout.flush()
            replies.write(json.dumps([error, to_plain(value)]).encode() + b"\n")
            replies.flush()

        try:
            drop_privileges()
            os.chdir("/tmp")
            reply(None)
            program, entry_point = from_plain(json.loads(requests.readline()))
            names: dict[str, Any] = {}
            run(program, "<completion>", names)
            reply(None)
            for request in requests:
                reply(None, names[entry_point](*from_plain(json.loads(request))))
        except BaseException as error:  # noqa: BLE001 - sys.exit() is a wrong answer too
            sys.excepthook(type(error), error, error.__traceback__)
            reply(describe(error))
        finally:
            os._exit(0)


class Child:
    """The grader's end of the pipes. It trusts nothing that it reads."""

    def __init__(self) -> None:
        (requests_in, requests_out), (replies_in, replies_out) = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.close(requests_out)
            os.close(replies_in)
            serve(requests_in, replies_out)
        os.close(requests_in)
        os.close(replies_out)
        self.requests, self.replies = os.fdopen(requests_out, "wb"), os.fdopen(replies_in, "rb")

    def call(self, *args: Any) -> Any:
        self.requests.write(json.dumps(to_plain(args)).encode() + b"\n")
        self.requests.flush()
        return self.receive()

    def receive(self) -> Any:
        line = self.replies.readline(MAX_REPLY_BYTES)
        if not line:
            raise Wrong("ended without an answer")
        if not line.endswith(b"\n"):
            raise Wrong(f"gave an answer that is cut short or over {MAX_REPLY_BYTES} bytes")
        error, value = json.loads(line)
        if error is not None:
            raise Wrong(f"raised {error}")
        return from_plain(value)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


def load_tests(row: dict[str, str]) -> dict[str, Any]:
    """The tests, with the prompt's own helpers, such as the encoder that a decoder must undo."""
    names: dict[str, Any] = {}
    run(row["prompt"], "<prompt>", names)
    run(row["test"], "<test>", names)
    # The completion may be able to rewrite the standard library, so no import may come after it.
    for line in map(str.strip, row["test"].splitlines()):
        if line.startswith(("import ", "from ")):
            run(line, "<test>", {})
    sys.meta_path.clear()
    return names


def find_fault(row: dict[str, str], tests: dict[str, Any], child: Child) -> str | None:
    """Why the completion is wrong, or None if it passes."""
    tests[row["entry_point"]] = child.call
    try:
        child.call(row["prompt"] + row["completion"], row["entry_point"])
        tests["check"](child.call)
    except BaseException as error:  # noqa: BLE001 - from here on, any error is the completion's
        fault = str(error) if isinstance(error, Wrong) else describe(error)
        test_line, entry = "", error.__traceback__
        while entry:
            if entry.tb_frame.f_code.co_filename == "<test>":
                test_line = ", at " + row["test"].split("\n")[entry.tb_lineno - 1].strip()
            entry = entry.tb_next
        return fault[:MAX_REASON_CHARS] + test_line[:MAX_REASON_CHARS]
    return None


def main() -> NoReturn:
    prctl(PR_SET_DUMPABLE, 0)  # Closes ptrace and /proc/PID to processes of the same user.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    child = Child()  # Before the row is read, so that the child's memory has no trace of it.
    with open(os.environ["DSEC_INPUT"], "rb") as file:
        row = json.load(file)
    os.unlink(os.environ["DSEC_INPUT"])
    tests = load_tests(row)
    child.receive()  # It has dropped its privileges.

    passed = False
    try:
        fault = find_fault(row, tests, child)
        passed = fault is None
        reason = (fault or "").encode(errors="replace").decode()  # JSON has no lone surrogates.
        with open(os.environ["DSEC_RESULT"], "w") as result:
            json.dump({"passed": passed, "reason": reason}, result)
        print("passed" if passed else f"wrong: {reason}", flush=True)
        if not passed:  # Only now that the verdict is settled, since the reason quotes a test.
            print(f"wrong: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(0 if passed else WRONG_EXIT_CODE)


if __name__ == "__main__":
    main()
