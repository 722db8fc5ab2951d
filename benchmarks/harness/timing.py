"""Takes samples, each within a bound on time."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click

# No one step may take longer. Slurm's sweep is the slowest, at about half a minute on two cores.
STEP_TIMEOUT_S = 600
# What every contender may use. Narrow it with `taskset`.
CPU_COUNT = len(os.sched_getaffinity(0))

Argv = Sequence[str | Path]


def run(
    argv: Argv, *, stdin: str = "", cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    """The command's output. A failure ends the benchmark, so that it never becomes a figure."""
    command, pipe = shlex.join(map(str, argv)), subprocess.PIPE
    with subprocess.Popen(
        argv, stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=cwd, env=env, process_group=0
    ) as process:
        try:
            output, errors = process.communicate(stdin, timeout=STEP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise click.ClickException(f"{command} took over {STEP_TIMEOUT_S} s") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        detail = (errors or output).strip()[-2000:]
        raise click.ClickException(f"{command} exited with {process.returncode}: {detail}")
    return output


def wait_until(condition: Callable[[], object], what: str, interval_s: float = 0.002) -> None:
    deadline = time.monotonic() + STEP_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise click.ClickException(f"waited {STEP_TIMEOUT_S} s for {what}")
        time.sleep(interval_s)


class Stopwatch:
    """Times a `with` block."""

    seconds: float

    def __enter__(self) -> "Stopwatch":
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Each contender's seconds, round by round.

    The order turns with each round, so that neither a slow spell of the machine nor what one
    contender leaves the kernel to clean up always falls on the same one.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in reversed(names) if number % 2 else names:
            samples[name].append(contenders[name]())
            click.echo(
                f"round {number + 1} of {rounds}: {name}: {samples[name][-1]:.3f} s", err=True
            )
    return samples
