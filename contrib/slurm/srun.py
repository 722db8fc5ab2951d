"""`srun`: drun, with Slurm's reach. Inside a job it just runs the command."""

import os
from collections import deque
from contextlib import suppress
from functools import partial

import click

from dsec.commands import drun
from dsec.commands.entry import command
from dsec.commands.submit_flags import submit_flags
from dsec.contrib.slurm.program import like_slurm
from dsec.contrib.slurm.reach import widened
from dsec.errors import InvalidRequest
from libdsec.submission.grammar import take_flags
from libdsec.submission.options import FOREGROUND_FLAGS

# What a node puts first on a host job's PATH. A script that sets PATH may find this one instead.
_IN_JOB = "/run/dsec/bin/srun"
# Flags of srun's alone that change nothing for one task.
_SWITCHES = {"-u", "--unbuffered", "-K", "--kill-on-bad-exit", "--overlap", "--exact", "--quiet"}
_WITH_VALUE = {"--cpu-bind", "--cpu_bind", "--mpi"}


def _for_steps(program: click.Command) -> click.Command:
    parse_args = program.parse_args

    def parse(ctx: click.Context, args: list[str]) -> list[str]:
        if "DSEC_ATTEMPT" in os.environ and os.path.exists(_IN_JOB):
            os.execv(_IN_JOB, [_IN_JOB, *args])
        return parse_args(ctx, _without_step_flags(args))

    program.parse_args = parse  # type: ignore[method-assign]
    return program


def _without_step_flags(args: list[str]) -> list[str]:
    words, kept = deque(args), list[str]()
    while words and words[0].startswith("-") and words[0] not in ("-", "--"):
        before = list(words)
        flag, equals, _ = words[0].partition("=")
        if flag in _SWITCHES | _WITH_VALUE:
            words = deque(before[2 if flag in _WITH_VALUE and not equals else 1 :])
            continue
        with suppress(InvalidRequest):  # `submit_flags` meets it again, and says what is wrong.
            next(take_flags(words, ["--pty"]))
        kept += before[: len(before) - len(words)]
    return [*kept, *words]


@like_slurm(usage_status=255)
@_for_steps
@submit_flags(FOREGROUND_FLAGS)
@command("srun")
@click.option("--pty", is_flag=True, help="Give the task a terminal.")
@click.argument("argv", nargs=-1, required=True, metavar="CMD [ARGS]...")
def main(argv: tuple[str, ...], pty: bool, **options: object) -> int:
    """Run CMD on DSec as one task, with your input, its output and its exit code.

    \b
    Examples:
      srun -c 4 make -j4
      srun --pty bash
    """
    adapt = partial(widened, chose_network=options["network"] is not None)
    return drun.run(argv, pty, options, adapt)
