"""The client of a DSec cluster. Start at `client.py`.

Names load on first use, so that the commands, which need only `transport/`, start fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsec.api import Progress, TaskInfo
    from dsec.errors import (
        Conflict,
        DSecError,
        InvalidRequest,
        LimitExceeded,
        NotFound,
        PermissionDenied,
        StorageFailed,
        Unauthenticated,
        Unavailable,
        Unsupported,
    )
    from dsec.states import State
    from libdsec.client import DSecClient
    from libdsec.job import Job
    from libdsec.local import LocalCluster

__all__ = [
    "Conflict",
    "DSecClient",
    "DSecError",
    "InvalidRequest",
    "Job",
    "LimitExceeded",
    "LocalCluster",
    "NotFound",
    "PermissionDenied",
    "Progress",
    "State",
    "StorageFailed",
    "TaskInfo",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
]

_MODULES = dict.fromkeys(__all__, "dsec.errors") | {
    "DSecClient": "libdsec.client",
    "Job": "libdsec.job",
    "LocalCluster": "libdsec.local",
    "Progress": "dsec.api",
    "State": "dsec.states",
    "TaskInfo": "dsec.api",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULES[name]), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
