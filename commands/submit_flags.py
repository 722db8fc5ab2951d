"""Gives a command the flags of `libdsec.submission.options`, read as sbatch reads its own."""

from collections import deque
from collections.abc import Callable, Mapping

import click

from dsec.commands.entry import complain
from dsec.errors import InvalidRequest
from libdsec.submission import sbatch_flags
from libdsec.submission.grammar import UnknownFlag, take_flags
from libdsec.submission.options import FLAGS, Flag, long_flag


def submit_flags(flags: Mapping[str, Flag]) -> Callable[[click.Command], click.Command]:
    """Decorates a command, whose function then gets each key: None where the flag is not given.

    The flags end at the first word that is not one, so a script's own reach the script.
    """

    def decorate(program: click.Command) -> click.Command:
        program.params[:0] = [_option(key, flag) for key, flag in flags.items()]
        parse_args = program.parse_args

        def parse_like_sbatch(ctx: click.Context, args: list[str]) -> list[str]:
            return parse_args(ctx, _spelt_out(ctx, args))

        program.parse_args = parse_like_sbatch  # type: ignore[method-assign]
        return program

    return decorate


def _option(key: str, flag: Flag) -> click.Option:
    names = [f"-{flag.letter}", long_flag(key)] if flag.letter else [long_flag(key)]
    return click.Option(
        names,
        is_flag=flag.metavar is None,
        default=None,
        metavar=flag.metavar,
        multiple=flag.repeats,
        callback=lambda _context, _option, value: None if value == () else value,
        help=flag.help,
    )


def _spelt_out(ctx: click.Context, args: list[str]) -> list[str]:
    """Click knows neither abbreviations nor a value that is optional only after `=`."""
    words = deque(args)
    flags: list[str] = []
    switches = [
        name for param in ctx.command.params if param.name not in FLAGS for name in param.opts
    ]
    ignored: dict[str, None] = {}
    try:
        for name, value in take_flags(words, switches):
            if name.replace("-", "_") not in FLAGS and f"--{name}" not in [*switches, "--help"]:
                if sbatch_flags.is_ignored(name, value):
                    ignored[f"--{name}"] = None
                continue
            word = f"--{name}" if value is None else f"--{name}={value}"
            # Click orders switches by their first use, and the last of two opposites must win.
            flags = [earlier for earlier in flags if earlier != word] + [word]
    except UnknownFlag as error:
        if not error.flag.startswith("--"):
            raise click.NoSuchOption(error.flag, ctx=ctx) from None
        flags.append(error.flag)  # Click refuses it, and suggests a flag that is close.
    except InvalidRequest as error:
        raise click.UsageError(str(error), ctx) from None
    if ignored:
        names = ", ".join(ignored)
        complain(ctx.command_path, f"warning: ignoring what has no meaning here: {names}")
    return [*flags, "--", *words]
