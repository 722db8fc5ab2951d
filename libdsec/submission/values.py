"""Reads the value of an option, given as a flag's text or as a Python value."""

import os
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Literal, TypeVar

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.indices import MAX_INDEX, IndexSet
from dsec.network_rules import read_rules
from dsec.spec import MAX_RULED_PATHS, InputFile, LatencyClass, WarningSignal
from dsec.units import MIB, TIB, format_size, parse_size, parse_time_limit

_Choice = TypeVar("_Choice", bound=str)

# The bounds of `dsec.spec`, checked here too so that an error names the flag and its line.
_MAX_NAME_LENGTH = 1024
MIN_MEMORY_BYTES = 4 * MIB
_MAX_MEMORY_BYTES = 1024 * TIB
_MAX_TIME_LIMIT_S = 10 * 365 * 86400
_MAX_NICE = 2147483645


def os_text(value: object) -> str:
    """Text that the kernel can take, which need not be UTF-8."""
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InvalidRequest(f"expected text, but got {type(value).__name__}")
    if "\0" in (string := str(value)):
        raise InvalidRequest(f"{string[:80]!r} holds a NUL character")
    return string


def text(value: object) -> str:
    string = os_text(value)
    try:
        string.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{string[:80]!r} is not valid UTF-8") from None
    return string


def filled(value: object) -> str:
    if not (string := text(value)):
        raise InvalidRequest("the value is empty")
    return string


def name(value: object) -> str:
    if len(string := text(value)) > _MAX_NAME_LENGTH:
        raise LimitExceeded(f"{len(string)} characters, but the limit is {_MAX_NAME_LENGTH}")
    return string


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequest(f"{value!r} is not True or False")
    return value


def one_of(*choices: _Choice) -> Callable[[object], _Choice]:
    def parse(value: object) -> _Choice:
        for choice in choices:
            if text(value).lower() == choice:
                return choice
        raise InvalidRequest(f"{value!r} is not supported; use {' or '.join(choices)}")

    return parse


latency_class: Callable[[object], LatencyClass] = one_of("be", "ls")


def integer(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        string = text(value).strip()
        if not (re.fullmatch(r"[-+]?[0-9]{1,18}", string) and low <= int(string) <= high):
            raise InvalidRequest(f"{string!r} is not a whole number from {low} to {high}")
        return int(string)

    return parse


nice = integer(-_MAX_NICE, _MAX_NICE)
throttle = integer(0, 10**9)


def several(value: object) -> list[object]:
    if isinstance(value, Mapping):
        raise InvalidRequest("expected text or a list, but got a mapping")
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _pairs(value: object, separator: str, form: str) -> list[tuple[str, str]]:
    if isinstance(value, Mapping):
        return [(filled(key), text(item)) for key, item in value.items()]
    pairs = []
    for item in map(text, several(value)):
        key, found, rest = item.partition(separator)
        if not (key and found):
            raise InvalidRequest(f"{item!r} is not {form}")
        pairs.append((key, rest))
    return pairs


def labels(value: object) -> list[tuple[str, str]]:
    pairs = [(name(key), name(item)) for key, item in _pairs(value, "=", "KEY=VALUE")]
    if bad := [key for key, _ in pairs if "=" in key]:
        raise InvalidRequest(f"the key {bad[0]!r} holds a =, so no filter could name it")
    return pairs


def inputs(value: object) -> list[InputFile]:
    form = "COLUMN:PATH; unlike sbatch's, this flag writes a manifest's field to a file"
    return [
        InputFile(column=name(column), path=filled(path))
        for column, path in _pairs(value, ":", form)
    ]


def globs(value: object) -> list[str]:
    return [filled(item) for item in several(value)]


def ruled_paths(value: object) -> tuple[str, ...]:
    if len(paths := tuple(dict.fromkeys(globs(value)))) > MAX_RULED_PATHS:
        raise LimitExceeded(f"{len(paths):,} paths are over the limit of {MAX_RULED_PATHS}")
    if longest := next((path for path in paths if len(path.encode()) > 4095), ""):
        raise InvalidRequest(f"{longest[:80]!r} is too long for a path")
    return paths


def network(value: object) -> Literal["none", "host"] | dict[str, bool]:
    if isinstance(value, str) and filled(value).strip().lower() in ("none", "host"):
        return "host" if value.strip().lower() == "host" else "none"
    return read_rules(value)


def disk_bytes(value: object) -> int:
    if (size := parse_size(text(value))) > _MAX_MEMORY_BYTES or 0 < size < MIB:
        raise InvalidRequest(f"{value!r} is not from 1M to 1024T, or 0 for no bound")
    return size


def array(value: object) -> tuple[IndexSet | None, int]:
    """The indices and the throttle. `%N` alone has no indices: a manifest must give them."""
    if isinstance(value, str):
        ranges, percent, limit = value.strip().partition("%")
        most = throttle(limit) if percent else 0
        if percent and not ranges:
            return None, most
        if ranges.startswith("[") and ranges.endswith("]"):
            ranges = ranges[1:-1]
        indices = IndexSet.parse(ranges)
    elif isinstance(value, range) and value and value.step > 0 and value.start >= 0:
        indices, most = IndexSet.parse(f"{value.start}-{value[-1]}:{value.step}"), 0
    elif isinstance(value, Iterable):
        indices, most = IndexSet(map(integer(0, MAX_INDEX), value)), 0
    else:
        raise InvalidRequest(f"{value!r} could be a count or an index; give a range or a list")
    if not indices:
        raise InvalidRequest("there is no index")
    return indices, most


def cpu_millis(value: object) -> int:
    string = text(value).strip()
    if not (re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", string) and float(string) >= 0.01):
        raise InvalidRequest(f"{string!r} is not a number of CPUs from 0.01 up")
    return round(float(string) * 1000)


def size_bytes(value: object) -> int:
    if not (size := parse_size(text(value))):
        raise InvalidRequest("0, which in Slurm is all of a node, is not supported; give a size")
    if size > _MAX_MEMORY_BYTES:
        raise InvalidRequest(f"{value!r} is more than any node has; a bare number is MiB")
    return size


def memory_bytes(value: object) -> int:
    if (size := size_bytes(value)) < MIN_MEMORY_BYTES:
        raise InvalidRequest(f"{value!r} is below the least, {format_size(MIN_MEMORY_BYTES)}")
    return size


def time_limit_s(value: object) -> int:
    if isinstance(value, timedelta):
        # Zero would lift the limit, which is the opposite of what a spent budget means.
        if value <= timedelta(0):
            raise InvalidRequest(f"{value!r} leaves no time")
        value = f"{value.total_seconds():f}s"
    elif isinstance(value, float):
        value = f"{value}m"
    if (seconds := parse_time_limit(text(value))) > _MAX_TIME_LIMIT_S:
        raise InvalidRequest(f"{value!r} is over ten years; 0 means no limit")
    return seconds


def warning_signal(value: object) -> WarningSignal:
    string = text(value).strip().upper()
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?(\w+)(?:@(.*))?", string, re.ASCII)
    if not match:
        raise InvalidRequest(f"{value!r} is not [B:]SIGNAL[@SECONDS], such as B:USR1@60")
    if match[2].isdecimal():
        number = integer(1, 64)(match[2])
    elif (known := signal.Signals.__members__.get(f"SIG{match[2]}")) is not None:
        number = known.value
    else:
        raise InvalidRequest(f"there is no signal {match[2]}")
    before_s = 60 if match[3] is None else integer(0, 65535)(match[3])
    return WarningSignal(number=number, before_s=before_s, script_only="B" in (match[1] or ""))


def one_node(value: object) -> None:
    """A range such as 1-4 allows one node too."""
    if not re.fullmatch(r"1(-[1-9][0-9]*)?", text(value).strip()):
        raise InvalidRequest(f"{value} is not supported: a task has one node; --array makes many")


def one_task(value: object) -> None:
    if text(value).strip() != "1":
        raise InvalidRequest(f"{value} is not supported; use --array for tasks, or -c for CPUs")


def node_names(value: object) -> tuple[str, ...]:
    import hostlist  # Few jobs name nodes, and dsub must start fast.

    expression = ",".join(map(text, several(value)))
    if "/" in expression:  # As in Slurm, a file of names.
        try:
            with open(expression, encoding="utf-8-sig", errors="replace") as file:
                expression = re.sub(r"#.*", "", file.read(MIB))
        except OSError as error:
            raise InvalidRequest(f"can't read {expression}: {error.strerror}") from None
    try:
        return tuple(map(name, hostlist.expand_hostlist(",".join(expression.split()))))
    except hostlist.BadHostlist as error:
        raise InvalidRequest(f"{value!r} is not a list such as node[1-4]: {error}") from None
