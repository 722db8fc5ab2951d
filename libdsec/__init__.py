"""The client of a DSec cluster. Start at `client.py`.

Names load on first use, so that the commands, which need only `transport/`, start fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsec.api import Progress, ScheduleInfo, TaskInfo
    from dsec.calls import HistoryEntry
    from dsec.errors import (
        Conflict,
        DSecError,
        InvalidRequest,
        LimitExceeded,
        NotFound,
        PermissionDenied,
        SandboxEnded,
        Starved,
        StorageFailed,
        Unauthenticated,
        Unavailable,
        Unsupported,
    )
    from dsec.spec import Denials
    from dsec.states import State
    from libdsec.client import DSecClient
    from libdsec.errors import SandboxOSError, StartTimeout
    from libdsec.fncall.args import DSecFnCallArgs
    from libdsec.job import Job
    from libdsec.local import LocalCluster
    from libdsec.run_args import DSecContainerRunArgs, DSecMicroVMRunArgs, DSecVMRunArgs
    from libdsec.sandbox.command import CommandResult
    from libdsec.sandbox.forward import Forward
    from libdsec.sandbox.process import Process
    from libdsec.sandbox.sandbox import Sandbox
    from libdsec.sandbox.shell import Shell
    from libdsec.sandbox.snapshot import Snapshot
    from libdsec.sandbox.web import HttpResponse

__all__ = [
    "CommandResult",
    "Conflict",
    "DSecClient",
    "DSecContainerRunArgs",
    "DSecError",
    "DSecFnCallArgs",
    "DSecMicroVMRunArgs",
    "DSecVMRunArgs",
    "Denials",
    "Forward",
    "HistoryEntry",
    "HttpResponse",
    "InvalidRequest",
    "Job",
    "LimitExceeded",
    "LocalCluster",
    "NotFound",
    "PermissionDenied",
    "Process",
    "Progress",
    "Sandbox",
    "SandboxEnded",
    "SandboxOSError",
    "ScheduleInfo",
    "Shell",
    "Snapshot",
    "StartTimeout",
    "Starved",
    "State",
    "StorageFailed",
    "TaskInfo",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
]

_MODULES = dict.fromkeys(__all__, "dsec.errors") | {
    "CommandResult": "libdsec.sandbox.command",
    "DSecClient": "libdsec.client",
    "DSecContainerRunArgs": "libdsec.run_args",
    "DSecFnCallArgs": "libdsec.fncall.args",
    "DSecMicroVMRunArgs": "libdsec.run_args",
    "DSecVMRunArgs": "libdsec.run_args",
    "Denials": "dsec.spec",
    "Forward": "libdsec.sandbox.forward",
    "HistoryEntry": "dsec.calls",
    "HttpResponse": "libdsec.sandbox.web",
    "Job": "libdsec.job",
    "LocalCluster": "libdsec.local",
    "Process": "libdsec.sandbox.process",
    "Progress": "dsec.api",
    "Sandbox": "libdsec.sandbox.sandbox",
    "SandboxOSError": "libdsec.errors",
    "ScheduleInfo": "dsec.api",
    "Shell": "libdsec.sandbox.shell",
    "Snapshot": "libdsec.sandbox.snapshot",
    "StartTimeout": "libdsec.errors",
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
