"""The states of a task, and whose doing each end is."""

from enum import StrEnum


class State(StrEnum):
    PENDING = "PENDING"
    CONFIGURING = "CONFIGURING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    TIMEOUT = "TIMEOUT"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    CANCELLED = "CANCELLED"
    BOOT_FAIL = "BOOT_FAIL"
    NODE_FAIL = "NODE_FAIL"
    PREEMPTED = "PREEMPTED"

    @property
    def is_final(self) -> bool:
        return self not in UNFINISHED


UNFINISHED = frozenset({State.PENDING, State.CONFIGURING, State.RUNNING, State.PAUSED})
# The task has a sandbox that can be reached.
STARTED = frozenset({State.RUNNING, State.PAUSED})
# Only these say that the code failed, so only these may become a reward of zero.
OWN_FAILURES = frozenset({State.FAILED, State.TIMEOUT, State.OUT_OF_MEMORY})
PLATFORM_FAILURES = frozenset({State.BOOT_FAIL, State.NODE_FAIL, State.PREEMPTED})
