"""The flags that choose tasks: by ids, users, names, states, labels and the like."""

import os
import pwd
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from dsec.errors import InvalidRequest
from dsec.ids import parse_selectors
from dsec.states import State
from libdsec.transport.endpoint import find_endpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Slurm's short forms. It calls a paused job suspended.
STATE_CODES = {
    State.PENDING: "PD",
    State.CONFIGURING: "CF",
    State.RUNNING: "R",
    State.PAUSED: "S",
    State.COMPLETED: "CD",
    State.FAILED: "F",
    State.TIMEOUT: "TO",
    State.OUT_OF_MEMORY: "OOM",
    State.CANCELLED: "CA",
    State.BOOT_FAIL: "BF",
    State.NODE_FAIL: "NF",
    State.PREEMPTED: "PR",
}


def parse_ids(texts: Iterable[str]) -> tuple[str, ...]:
    """One id for each that `texts` lists, checked before anything is sent."""
    return tuple(
        str(job_id) if indices is None else f"{job_id}_[{indices}]"
        for text in texts
        for job_id, indices in parse_selectors(text)
    )


def parse_words(texts: Iterable[str]) -> tuple[str, ...]:
    """The items of lists with commas."""
    return tuple(word for text in texts for word in _nonempty(text.split(",")))


def parse_whole(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for text in texts for word in _nonempty([text]))


def parse_states(texts: Iterable[str]) -> tuple[State, ...]:
    known = {name: [state] for state, code in STATE_CODES.items() for name in (state, code)}
    known |= {"SUSPENDED": [State.PAUSED], "ALL": list(State)}
    states: list[State] = []
    for word in parse_words(texts):
        if word.strip().upper() not in known:
            raise InvalidRequest(f"{word!r} is not a state; choose from {', '.join(State)}")
        states += known[word.strip().upper()]
    return tuple(dict.fromkeys(states))


def parse_labels(texts: Iterable[str]) -> tuple[str, ...]:
    for text in texts:
        if "=" not in text:
            raise InvalidRequest(f"{text!r} is not a label; write it like KEY=VALUE")
    return tuple(texts)


def parse_nodes(texts: Iterable[str]) -> tuple[str, ...]:
    from hostlist import BadHostlist, expand_hostlist

    text = ",".join(texts)
    try:
        if names := tuple(expand_hostlist(text)):
            return names
        cause = "it is empty"
    except BadHostlist as error:
        cause = str(error)
    raise InvalidRequest(f"{text!r} is not a list of nodes such as n1,n[3-5]: {cause}")


def _nonempty(words: list[str]) -> list[str]:
    # An unset shell variable must not become "no filter", least of all in `dcancel`.
    if not any(words):
        raise InvalidRequest("the value is empty")
    return [word for word in words if word]


def list_option(
    *names: str, parse: Callable[[Iterable[str]], object] = parse_words, **settings: Any
) -> Callable[[_Function], _Function]:
    """An option that may be repeated, and whose values `parse` reads."""

    def callback(_context: click.Context, _option: click.Parameter, texts: list[str]) -> object:
        try:
            return parse(texts)
        except InvalidRequest as error:
            raise click.BadParameter(str(error)) from None

    return click.option(*names, multiple=True, callback=callback, **settings)


user_option = list_option("-u", "--user", "users", metavar="USERS", help="Only these users' tasks.")
me_option = click.option("--me", is_flag=True, help="Only your own tasks.")
label_option = list_option(
    "--label", "labels", parse=parse_labels, metavar="K=V", help="Only jobs with this label."
)
name_option = list_option(
    "-n",
    "--name",
    "--jobname",
    "names",
    parse=parse_whole,
    metavar="NAME",
    help="Only jobs with this name.",
)
project_option = list_option(
    "-A", "--account", "--accounts", "projects", metavar="PROJECTS", help="Only these projects'."
)
qos_option = list_option("-q", "--qos", metavar="QOS", help="Only jobs with these QoS.")
jobs_option = list_option(
    "-j", "--jobs", "ids", parse=parse_ids, metavar="IDS", help="Only these: 12, 12_3, 12_[3-9]."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def partition_option(letter: str) -> Callable[[_Function], _Function]:
    return list_option(
        letter, "--partition", "partitions", metavar="NAMES", help="Only in these partitions."
    )


def own_user(users: tuple[str, ...]) -> tuple[str]:
    """The filter of `--me`: the name that the controller gives this process."""
    if users:
        raise click.UsageError("--me and --user can't be used together")
    if find_endpoint(None, None).token:
        raise click.UsageError("--me can't tell whose token this is; name the user with -u")
    try:
        return (pwd.getpwuid(os.geteuid()).pw_name,)
    except KeyError:
        return (str(os.geteuid()),)
