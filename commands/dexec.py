"""`dexec`: runs a command in a live sandbox."""

import asyncio
import os
import shlex
from contextlib import aclosing, suppress
from functools import partial

import click

from dsec import api, calls
from dsec.commands.asking import live_task, wait_notice
from dsec.commands.entry import SIGNALLED, command, complain
from dsec.commands.foreground import (
    Interrupt,
    is_interrupted,
    platform_failures,
    run_in_foreground,
    running,
)
from dsec.commands.relay import Remote, relay
from dsec.commands.streams import STDIN, STDOUT
from dsec.commands.terminal import terminal_size, terminal_variables
from dsec.errors import DSecError, InvalidRequest
from libdsec import checks
from libdsec.connections import Connections
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.command import checked_argv, new_command
from libdsec.transport.blocking import Connection
from libdsec.transport.endpoint import find_endpoint

_SHELL = 'exec "${BASH:-/bin/sh}"'
# The longest that a node accepts: no output is dropped for want of a first read.
_PATIENCE_S = 10**9
# Between passing a signal on and killing the command.
_GRACE_S = 2
_NOT_FOUND = 127


@command("dexec", context_settings={"allow_interspersed_args": False})
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.option(
    "-i",
    "--interactive",
    is_flag=True,
    expose_value=False,
    help="Accepted: input is always passed on.",
)
@click.option("-u", "--user", metavar="USER[:GROUP]", help="By default, the sandbox's.")
@click.option("-D", "--chdir", metavar="DIR", help="The folder that the command starts in.")
@click.option(
    "-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Add a variable, or pass on yours."
)
@click.argument("task_id", metavar="ID")
@click.argument("argv", nargs=-1, metavar="[-- CMD [ARGS]...]")
def main(
    task_id: str,
    argv: tuple[str, ...],
    tty: bool,
    user: str | None,
    chdir: str | None,
    env: tuple[str, ...],
) -> int:
    """Run CMD in the sandbox of a running task, with your input, its output and its exit code.

    With no CMD it runs a shell, on a terminal if you are at one. A paused sandbox wakes.

    \b
    Examples:
      dexec 12_3 -- ps ax
      dexec -t -u nobody 12_3 -- top
      dexec 12_3
    """
    if argv and argv[0].startswith("-") and argv[0] != "--":
        raise click.UsageError(f"{argv[0]} comes after ID; flags go before it")
    argv = argv[1:] if argv[:1] == ("--",) else argv
    tty = tty or (not argv and os.isatty(STDIN) and os.isatty(STDOUT))
    with platform_failures():
        variables = (terminal_variables() if tty else {}) | dict(map(_variable, env))
        script, words = (None, checked_argv(argv)) if argv else (_SHELL, ())
        start = calls.Start(
            key=checks.key_or_random(None),
            command=new_command(script, words, None, chdir, variables, user),
            terminal=terminal_size() if tty else None,
            patience_s=_PATIENCE_S,
        )
        with Connection() as connection:
            info = live_task(connection, task_id)
        if notice := wait_notice(info):
            complain("dexec", notice)
        status = run_in_foreground(partial(_run, info, start))
    if status == _NOT_FOUND and len(argv) == 1 and " " in argv[0]:
        line = shlex.join(["dexec", task_id, "--", "sh", "-c", argv[0]])
        complain("dexec", f"CMD is one program's name; for a shell's command line, run: {line}")
    return status


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals or name in os.environ):
        raise InvalidRequest(f"--env: {name!r} is not set; give it a value, as in NAME=VALUE")
    return name, value if equals else os.environ[name]


async def _run(info: api.SandboxInfo, start: calls.Start, interrupt: Interrupt) -> int:
    async with aclosing(Connections(find_endpoint(None, None))) as connections:
        channel, result = Channel(lambda: connections, info), None
        try:
            async with running(_follow(channel, start)) as following:
                if await is_interrupted(following, interrupt):
                    async with running(_pass_on(channel, start.key, interrupt.result())):
                        await asyncio.wait([following], timeout=_GRACE_S)
                    return SIGNALLED + interrupt.result()
                result = following.result()
        finally:
            if result is None:
                await channel.kill_orphan(start.key)
    if result.oom_killed:
        complain("dexec", f"sandbox {info.id} reached its memory limit, and a process was killed")
    return result.exit_code


async def _follow(channel: Channel, start: calls.Start) -> calls.Result:
    await channel.do(start)
    await relay(Remote(channel), start.key, on_terminal=start.terminal is not None)
    return await channel.call(calls.Wait(key=start.key), calls.Result)


async def _pass_on(channel: Channel, key: str, number: int) -> None:
    with suppress(DSecError):  # It may not have started, or may have ended.
        await channel.do(calls.Signal(key=key, number=number, serial=1))
