"""Refuses a spec whose parts are larger than the cluster or the kernel takes."""

import msgspec
from msgspec.structs import replace

from dsec.config import Limits
from dsec.errors import InvalidRequest, LimitExceeded
from dsec.spec import JobSpec
from dsec.units import KIB, MIB, format_size

# What execve takes: for one string with its NUL, and for all under the usual 8 MiB stack. Some of
# the latter is left for the variables that the node adds.
_MAX_STRING_BYTES = 128 * KIB
_MAX_STRINGS_BYTES = 2 * MIB - 128 * KIB
_POINTER_BYTES = 8
# These stay in memory for each queued job.
_MAX_LABEL_BYTES = 4 * KIB
# All of a spec but its script, arguments, environment and array.
_MAX_SETTINGS_BYTES = MIB


def check_size(what: str, size_bytes: int, limit_bytes: int, source: str) -> None:
    if size_bytes > limit_bytes:
        raise LimitExceeded(
            f"{what}: {size_bytes:,} bytes, and the limit is {format_size(limit_bytes)} ({source})"
        )


def check_sizes(spec: JobSpec, limits: Limits) -> None:
    check_size("the script", len(spec.script), limits.script_bytes, "limits.script_bytes")
    check_strings(spec.args, spec.env)
    check_labels(spec.labels)
    settings = msgspec.json.encode(replace(spec, script=b"", args=(), env={}, array=None))
    check_size("the job's binds, inputs and lists", len(settings), _MAX_SETTINGS_BYTES, "fixed")


def check_strings(args: tuple[str, ...], env: dict[str, str]) -> None:
    strings = [(f"argument {number}", arg) for number, arg in enumerate(args, 1)]
    strings += [(f"the variable {name[:64]!r}", f"{name}={text}") for name, text in env.items()]
    total_bytes, kernel = 0, "the kernel's; pass large data in a file or a manifest"
    for what, text in strings:
        size_bytes = len(text.encode()) + 1
        check_size(what, size_bytes, _MAX_STRING_BYTES, kernel)
        total_bytes += size_bytes + _POINTER_BYTES
    check_size("the arguments and environment", total_bytes, _MAX_STRINGS_BYTES, kernel)


def check_labels(labels: dict[str, str]) -> None:
    check_size("the labels", len(msgspec.json.encode(labels)), _MAX_LABEL_BYTES, "fixed")
    for key in labels:
        if "=" in key:  # A filter could not tell where it ends.
            raise InvalidRequest(f"the label {key!r} has = in its key")


def check_toolkits(toolkits: tuple[str, ...], limits: Limits) -> None:
    if len(toolkits) > limits.toolkits:
        raise LimitExceeded(
            f"a task has {len(toolkits)} toolkits, and the limit is {limits.toolkits}"
            " (limits.toolkits); pack some of them together"
        )
