"""What Slurm's commands do alike: long flags can be cut short, and `-V` prints a version."""

from collections.abc import Callable
from typing import Any

import click

from dsec import __version__
from dsec.commands.entry import command

# Libraries read the number to learn which formats to expect.
VERSION = f"slurm 22.05.8 (DSec {__version__})"


def like_slurm(usage_status: int = 1) -> Callable[[click.Command], click.Command]:
    def decorate(program: click.Command) -> click.Command:
        parse_args = program.parse_args

        def parse(ctx: click.Context, args: list[str]) -> list[str]:
            if args in (["-V"], ["--version"]):
                click.echo(VERSION)
                ctx.exit()
            try:
                return parse_args(ctx, args)
            except click.UsageError as error:
                error.exit_code = usage_status  # type: ignore[misc]
                raise

        program.parse_args = parse  # type: ignore[method-assign]
        return program

    return decorate


def slurm_command(name: str, **settings: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """For all but sbatch and srun, whose flags `submit_flags` reads."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        program = command(name, **settings)(function)
        parse_args = program.parse_args

        def parse(ctx: click.Context, args: list[str]) -> list[str]:
            return parse_args(ctx, [_in_full(word, program) for word in args])

        program.parse_args = parse  # type: ignore[method-assign]
        return like_slurm()(program)

    return decorate


def accepted(*names: str, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A switch that asks for what holds anyway."""
    return click.option(*names, is_flag=True, expose_value=False, hidden=True, **settings)


def _in_full(word: str, program: click.Command) -> str:
    typed, equals, value = word.partition("=")
    if len(typed) < 3 or not typed.startswith("--"):
        return word
    fits = [
        next(flag for flag in param.opts if flag.startswith(typed))
        for param in program.params
        if any(flag.startswith(typed) for flag in param.opts)
    ]
    return fits[0] + equals + value if len(fits) == 1 else word
