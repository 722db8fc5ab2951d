"""`dctl update`: changes a job, by dsub's flags or by scontrol's `Key=Value` words."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from dsec import api
from dsec.commands.asking import ask
from dsec.commands.selection import parse_nodes
from dsec.errors import InvalidRequest
from dsec.ids import parse_selectors
from libdsec.submission import scheduling, values
from libdsec.transport.blocking import Connection


class _Change(NamedTuple):
    flags: tuple[str, ...]
    metavar: str
    # scontrol's names for it. The first is the usual one.
    keys: tuple[str, ...]
    parse: Callable[[str], object]


def _time_limit_s(text: str) -> int:
    if text.startswith(("+", "-")) and text != "-1":
        raise InvalidRequest("give the whole limit, and not a difference")
    return values.time_limit_s(text)


# By the fields of `api.JobUpdate`.
_CHANGES = {
    "name": _Change(("-J", "--job-name"), "NAME", ("JobName", "Name"), values.name),
    "comment": _Change(("--comment",), "TEXT", ("Comment",), values.name),
    "qos": _Change(("-q", "--qos"), "QOS", ("QOS",), lambda text: values.name(values.filled(text))),
    "nice": _Change(("--nice",), "N", ("Nice",), values.nice),
    "partitions": _Change(("-p", "--partition"), "NAMES", ("Partition",), scheduling.names),
    "constraint": _Change(("-C", "--constraint"), "FEATURES", ("Features",), scheduling.one_name),
    "throttle": _Change(("--throttle",), "N", ("ArrayTaskThrottle",), values.throttle),
    "time_limit_s": _Change(("-t", "--time"), "TIME", ("TimeLimit",), _time_limit_s),
    "begin_at": _Change(
        ("-b", "--begin"), "TIME", ("StartTime", "EligibleTime"), scheduling.begin_at
    ),
    "dependencies": _Change(
        ("-d", "--dependency"), "LIST", ("Dependency",), scheduling.dependencies
    ),
}
_FIELDS = {key.lower(): field for field, change in _CHANGES.items() for key in change.keys}
_DRAINS = {"drain": True, "undrain": False, "resume": False}


@click.command(
    params=[
        click.Option([*change.flags, field], metavar=change.metavar, help=f"Or {change.keys[0]}=.")
        for field, change in _CHANGES.items()
    ]
)
@click.argument("words", nargs=-1, required=True, metavar="JOBS [KEY=VALUE]...")
def update(words: tuple[str, ...], **flags: str | None) -> None:
    """Change jobs, for their tasks that have yet to start. The values are those of dsub.

    \b
    Examples:
      dctl update 12 --qos high --throttle 50
      dctl update JobId=12 Dependency= StartTime=now
    """
    ids, pairs = _split(words)
    if "nodename" in pairs and not (ids or any(text is not None for text in flags.values())):
        _update_nodes(pairs)
        return
    given = {field: (_CHANGES[field].flags[-1], text) for field, text in flags.items()}
    for key, text in pairs.values():
        if key.lower() not in _FIELDS:
            known = ", ".join(change.keys[0] for change in _CHANGES.values())
            raise InvalidRequest(f"{key} can't be changed; what can is {known}")
        given[_FIELDS[key.lower()]] = key, text
    changes = {
        field: _parsed(field, typed, text)
        for field, (typed, text) in given.items()
        if text is not None
    }
    if not (ids and changes):
        raise click.UsageError("name a job and what to change, as in: dctl update 12 --qos high")
    job_ids = _job_ids(ids)
    with Connection() as connection:
        for job_id in job_ids:
            connection.call(api.UPDATE, api.JobUpdate(job_id=job_id, **changes))


def _split(words: tuple[str, ...]) -> tuple[list[str], dict[str, tuple[str, str]]]:
    """The ids, and each other key as it was typed, with its value."""
    ids, pairs = [], {}
    for word in words:
        key, equals, text = word.partition("=")
        if re.fullmatch("job(id)?", key, re.IGNORECASE):
            ids += [text] * bool(equals)
        elif equals:
            pairs[key.lower()] = key, text
        else:
            ids.append(word)
    return ids, pairs


def _parsed(field: str, typed: str, text: str) -> Any:
    try:
        return _CHANGES[field].parse(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"{typed}: {error}") from None


def _job_ids(texts: list[str]) -> list[int]:
    selectors = [selector for text in texts for selector in parse_selectors(text)]
    for job_id, indices in selectors:
        if indices is not None:
            raise InvalidRequest(f"the tasks of an array change together; name the job, {job_id}")
    return [job_id for job_id, _ in selectors]


def _update_nodes(pairs: dict[str, tuple[str, str]]) -> None:
    given = {key: text for key, (_, text) in pairs.items()}
    state = given.get("state", "").lower()
    if state not in _DRAINS or given.keys() - {"nodename", "state", "reason"}:
        raise InvalidRequest(
            "a node takes State=DRAIN, with a Reason, or State=RESUME; dsec.toml has the rest"
        )
    nodes = parse_nodes([given["nodename"]])
    drain = api.Drain(nodes=nodes, drain=_DRAINS[state], reason=given.get("reason", ""))
    ask(api.DRAIN, drain)
