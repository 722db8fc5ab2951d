"""What every command does alike: `--version`, and errors as a line or two with no traceback."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import click

from dsec import __version__
from dsec.commands.display import inert
from dsec.errors import DSecError, Unavailable

_Function = Callable[..., Any]
# A shell reports an end by a signal as this plus its number.
SIGNALLED = 128


class _Program(click.Command):
    def main(  # type: ignore[override]
        self, args: Sequence[str] | None = None, prog_name: str | None = None, **extra: Any
    ) -> NoReturn:
        name = prog_name or self.name or ""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            try:
                status = super().main(args, name, standalone_mode=False, **extra)
            finally:
                sys.stdout.flush()
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            status = error.exit_code
        except click.UsageError as error:
            # Click puts each choice of a missing argument on a line of its own.
            complain(name, error.format_message().replace("\n\t", " "))
            click.echo(f"Try '{error.ctx.command_path if error.ctx else name} --help'.", err=True)
            status = error.exit_code
        except click.ClickException as error:
            complain(name, error.format_message() + _task_hint(error.__context__))
            status = error.exit_code
        except DSecError as error:
            complain(name, str(error) + _task_hint(error))
            status = 1
        except (click.Abort, KeyboardInterrupt):
            status = SIGNALLED + signal.SIGINT
        except (BrokenPipeError, _ReaderLeft):
            _discard_output()
            status = SIGNALLED + signal.SIGPIPE
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            complain(name, f"{where}{error.strerror or error}")
            _discard_output()
            status = 1
        sys.exit(status if isinstance(status, int) else 0)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise _ReaderLeft from None


class _ProgramGroup(_Program, click.Group):
    pass


class _ReaderLeft(Exception):
    """Carries a broken pipe past click, which would exit with the status of a real failure."""


def command(name: str, **click_kwargs: Any) -> Callable[[_Function], click.Command]:
    """Like `click.command`, and the result is an entry point. An int it returns is its status."""
    return lambda function: _with_version(
        click.command(name, cls=_Program, **click_kwargs)(function)
    )


def group(name: str, **click_kwargs: Any) -> Callable[[_Function], click.Group]:
    """Like `command`, for a program with subcommands."""

    def decorate(function: _Function) -> click.Group:
        program = click.group(name, cls=_ProgramGroup, **click_kwargs)(function)
        _with_version(program)
        return program

    return decorate


def program_name() -> str:
    """For code that runs under several names, as dsub's does under sbatch."""
    return click.get_current_context().find_root().info_name or ""


def complain(name: str, message: str) -> None:
    """Print an error or a warning to standard error, after the command's name."""
    for line in message.split("\n"):
        click.echo(f"{name}: {inert(line)}", err=True)


def warn(message: str) -> None:
    complain(program_name(), f"warning: {message}")


def _task_hint(error: BaseException | None) -> str:
    if isinstance(error, Unavailable) and "DSEC_ATTEMPT" in os.environ:
        return (
            "\nthis runs inside a task, and tasks can't reach the cluster; run it outside the job"
        )
    return ""


def _with_version(program: click.Command) -> click.Command:
    return click.version_option(__version__, message="%(prog)s (DSec) %(version)s")(program)


def _discard_output() -> None:
    """Python flushes at exit, and would report the failed write once more."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())
