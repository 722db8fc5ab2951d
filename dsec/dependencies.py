"""Dependencies between jobs, read and written as Slurm's `--dependency` has them."""

import re
from collections.abc import Iterator
from typing import Literal, get_args

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.indices import IndexSet
from dsec.spec import Dependencies, Dependency

_Kind = Literal["after", "afterany", "afterok", "afternotok", "aftercorr"]
_KINDS: dict[str, _Kind] = {kind: kind for kind in get_args(_Kind)}
_MAX_COUNT = 10_000
_MAX_DELAY_MINUTES = 10 * 365 * 1440
# These separate, except within the brackets of 12_[1,3-9:2].
_OUTSIDE_BRACKETS = r"{}(?![^\[\]]*\])"
# squeue prints a state after each, and Slurm reads its own output.
_TARGET = (
    r"(\d{1,15})(?:_(?:\*|(\d+)|\[([^\]]+)\]))?(?:\+(\d{1,9}))?(?:\((?:unfulfilled|failed)\))?"
)


def parse_dependencies(text: str) -> Dependencies:
    """Read `afterok:12:13,singleton` or `after:12+5?afterany:14_3`. Nothing, or 0, is none."""
    if (text := text.strip()) in ("", "0"):
        return Dependencies()
    separators = set(re.findall(_OUTSIDE_BRACKETS.format("[,?]"), text))
    if len(separators) > 1:
        raise InvalidRequest("use `,` for all of them or `?` for any one, but not both")
    on: dict[Dependency, None] = {}
    for item in re.split(_OUTSIDE_BRACKETS.format("[,?]"), text):
        for dependency in _item(item.strip().lower()):
            on[dependency] = None
            if len(on) > _MAX_COUNT:
                raise LimitExceeded(f"over {_MAX_COUNT:,} dependencies; name whole jobs instead")
    return Dependencies(on=tuple(on), any_one="?" in separators)


def _item(item: str) -> Iterator[Dependency]:
    if item.partition("(")[0] == "singleton":
        yield Dependency(kind="singleton")
        return
    name, *targets = re.split(_OUTSIDE_BRACKETS.format(":"), item)
    if name[:1].isdecimal() and not targets:
        name, targets = "afterany", [name]
    if name not in _KINDS:
        raise InvalidRequest(
            f"{name!r} is not a kind of dependency; use {', '.join(_KINDS)} or singleton"
        )
    for target in targets or [""]:
        yield from _on(_KINDS[name], target)


def _on(kind: _Kind, target: str) -> Iterator[Dependency]:
    match = re.fullmatch(_TARGET, target, re.ASCII)
    if not match or not int(match[1]):
        what = f"{target!r} is not a job's id" if target else "a job's id is missing"
        raise InvalidRequest(f"{what}; write it like {kind}:12 or {kind}:12_3")
    job_id, indices, minutes = int(match[1]), match[2] or match[3], int(match[4] or 0)
    if minutes and kind != "after":
        raise InvalidRequest(f"{kind}:{target} has a delay, which only `after` takes")
    if minutes > _MAX_DELAY_MINUTES:
        raise InvalidRequest(f"the delay of {target} is over ten years; it is in minutes")
    for index in IndexSet.parse(indices) if indices else [None]:
        yield Dependency(kind=kind, job_id=job_id, index=index, delay_s=60 * minutes)


def format_dependencies(dependencies: Dependencies) -> str:
    return ("?" if dependencies.any_one else ",").join(map(_written, dependencies.on))


def _written(dependency: Dependency) -> str:
    if dependency.kind == "singleton":
        return "singleton"
    index = "" if dependency.index is None else f"_{dependency.index}"
    delay = f"+{-(-dependency.delay_s // 60)}" if dependency.delay_s else ""
    return f"{dependency.kind}:{dependency.job_id}{index}{delay}"
