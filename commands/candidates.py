"""Given the words of a command line, prints what its last one could become. Shells run this."""

import os
import re
import signal
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint, distribution

import click

from dsec import api
from dsec.commands.display import inert
from dsec.commands.slurm_path import ENTRY_POINTS
from dsec.errors import DSecError
from dsec.states import State
from libdsec.transport.blocking import Connection

# Words, each with its help.
Candidates = dict[str, str]

# Nobody waits longer for a Tab.
_PATIENCE_S = 2
# A shell inserts these as they are.
_SAFE = re.compile(r"[\w./,=@+-]+", re.ASCII)


def programs() -> dict[str, EntryPoint]:
    points = distribution("dsec-cluster").entry_points
    return {each.name: each for each in points if each.group in ("console_scripts", ENTRY_POINTS)}


def candidates(program: click.Command, words: list[str]) -> Candidates:
    """`words` follow the program's name. Nothing is parsed for real, so nothing is refused."""
    # Bash gives the `=` of `--qos=high` as a word of its own. The others don't split there.
    *before, typed = [word for word in words[:-1] if word != "="] + [words[-1].removeprefix("=")]
    command, option, position = program, None, 0
    for word in before:
        if option:
            option = None
        elif word == "--":
            return {}
        elif word.startswith("-"):
            option = _taking_value(command, word)
        elif isinstance(command, click.Group) and word in command.commands:
            command = command.commands[word]
        elif _ends_flags(command):
            return {}
        else:
            position += 1

    start = ""
    if not option and typed.startswith("--") and "=" in typed:
        flag, _, typed = typed.partition("=")
        option, start = _taking_value(command, flag), f"{flag}="
    if option:
        earlier, comma, typed = typed.rpartition(",")
        start, found = start + earlier + comma, _values(option, typed)
    elif start:
        found = {}
    elif typed.startswith("-"):
        found = _flags(command, short=not typed.startswith("--"))
    elif isinstance(command, click.Group):
        shown = (each for each in command.commands.items() if not each[1].hidden)
        found = {name: each.get_short_help_str(60) for name, each in shown}
    else:
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        arguments = arguments[position:] or [each for each in arguments if each.nargs == -1]
        found = _values(arguments[0], typed) if arguments else {}
    return {start + word: about for word, about in found.items() if word.startswith(typed)}


def _taking_value(command: click.Command, flag: str) -> click.Option | None:
    options = (each for each in command.params if isinstance(each, click.Option))
    return next((each for each in options if flag in each.opts and not each.is_flag), None)


def _ends_flags(command: click.Command) -> bool:
    """What follows a script or a program is its own."""
    first = next((each for each in command.params if isinstance(each, click.Argument)), None)
    return first is not None and first.name in ("script", "argv")


def _flags(command: click.Command, *, short: bool) -> Candidates:
    return {
        flag: each.help or ""
        for each in command.get_params(click.Context(command))
        if isinstance(each, click.Option) and not each.hidden
        for flag in (*each.opts, *each.secondary_opts)
        if short or flag.startswith("--")
    }


def _values(param: click.Parameter, typed: str) -> Candidates:
    if isinstance(param.type, click.Choice):
        return dict.fromkeys(map(str, param.type.choices), "")
    if re.fullmatch(r"[a-z]+(\|[a-z]+)+", param.metavar or ""):
        return dict.fromkeys(str(param.metavar).split("|"), "")
    if param.name == "states":
        return {state.lower() if typed.islower() else state.value: "" for state in State}
    if (look_up := _LOOKUPS.get(param.name or "")) is None or param.metavar in ("1", "N"):
        return {}
    try:
        with Connection(retry_s=0) as connection:
            return look_up(connection, typed)
    except DSecError:
        return {}


def _ids(connection: Connection, typed: str) -> Candidates:
    """Jobs. After `12_`, that job's tasks that are on a node."""
    entries = connection.call(api.QUEUE, api.TaskFilter())
    if "_" in typed:
        return {f"{e.job_id}_{e.indices}": e.state.value for e in entries if e.node and e.indices}
    return {str(entry.job_id): entry.name for entry in entries}


def _nodes(connection: Connection, typed: str) -> Candidates:
    return {node.name: node.state for node in connection.call(api.NODES, api.Nothing())}


def _partitions(connection: Connection, typed: str) -> Candidates:
    return {each.name: "" for each in connection.call(api.PARTITIONS, api.Nothing())}


def _qos(connection: Connection, typed: str) -> Candidates:
    return {each.name: "" for each in connection.call(api.QOS, api.Nothing())}


def _projects(connection: Connection, typed: str) -> Candidates:
    return {each.name: "" for each in connection.call(api.PROJECTS, api.PROJECTS.request())}


# By the name of an option or an argument.
_LOOKUPS: dict[str, Callable[[Connection, str], Candidates]] = {
    **dict.fromkeys(("ids", "task_id", "words"), _ids),
    **dict.fromkeys(("nodes", "nodelist", "exclude"), _nodes),
    **dict.fromkeys(("partition", "partitions"), _partitions),
    **dict.fromkeys(("account", "project", "projects"), _projects),
    "qos": _qos,
}


def main(name: str, *words: str) -> None:
    if words and (point := programs().get(os.path.basename(name))):
        program = point.load()
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(_PATIENCE_S)
        for word, about in candidates(program, list(words)).items():
            if _SAFE.fullmatch(word):
                print(f"{word}\t{inert(about)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
