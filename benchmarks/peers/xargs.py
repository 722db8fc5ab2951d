"""No queue and no records: `xargs -P`, bare or over bubblewrap."""

from collections.abc import Iterable

from benchmarks.harness.timing import CPU_COUNT, Argv, Stopwatch, run

NO_OP = ["/bin/sh", "-c", "true"]
BUBBLEWRAP = [
    *("bwrap", "--unshare-all", "--ro-bind", "/", "/"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"),
]


def sweep(command: Argv, items: Iterable[object]) -> float:
    """Runs the command once for each item, which replaces `{}`. Fails if any run does."""
    lines = "".join(f"{item}\n" for item in items)
    with Stopwatch() as watch:
        run(
            ["xargs", "-P", str(CPU_COUNT), "-d", "\n", "-I", "{}", *command],
            stdin=lines,
            env={"PATH": "/usr/local/bin:/usr/bin:/bin"},
        )
    return watch.seconds
