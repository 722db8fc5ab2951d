"""Stopping an attempt, when several may want that for different purposes."""

from dsec.scheduler.decisions import Decision, Stop
from dsec.scheduler.model import Attempt, Purpose

_YIELDING = (Purpose.EVICT, Purpose.PREEMPT, Purpose.REGROUP)


def stop(attempt: Attempt, purpose: Purpose) -> list[Decision]:
    """A user's latest word on what comes after the stop stands, and the platform's yields to it."""
    if attempt.stopping is purpose or (attempt.stopping and purpose in _YIELDING):
        return []
    attempt.stopping = purpose
    attempt.node.leaving[attempt.id] = attempt
    attempt.node.plan = None
    return [Stop(attempt)]
