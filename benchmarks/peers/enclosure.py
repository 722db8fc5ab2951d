"""Runs a peer's daemons where they can't be reached and can't be left behind.

Both peers listen on every address, so they get a network with loopback alone. Their own pid
namespace ends them all. Neither costs a task anything: the namespaces are made once.
"""

import sys
from pathlib import Path

from benchmarks.harness.scratch import scratch
from benchmarks.harness.timing import run

ENCLOSURE = [
    *("bwrap", "--dev-bind", "/", "/", "--proc", "/proc", "--die-with-parent"),
    *("--unshare-net", "--unshare-pid", "--unshare-uts", "--hostname", "localhost"),
]


def sweep(peer: str, task_count: int) -> float:
    """`peer` is a module here that takes a folder and a count, and prints seconds last."""
    with scratch(peer) as folder:
        program = [sys.executable, "-m", f"{__package__}.{peer}", str(folder), str(task_count)]
        return float(run([*ENCLOSURE, *program], cwd=Path(__file__).parents[2]).split()[-1])
