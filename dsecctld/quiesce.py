"""Readies the cluster to stop: nothing more is placed until the controller restarts.

Twice is the same as once, so it needs no receipt, and an idle cluster on a full disk can stop.
"""

import asyncio
import time

from dsec.api import Nothing, Quiesce
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.steer import wait_until_over
from dsec.errors import Conflict
from dsec.scheduler.nodes import on_quiesce

# After the SIGKILL, for a node to put away the output and report.
_REPORT_S = 10
_GIVE_BACK_S, _LOOK_S = 60, 0.1


async def quiesce(ctl: Controller, caller: Caller, request: Quiesce) -> Nothing:
    placed = [attempt for node in ctl.cluster.nodes.values() for attempt in node.attempts.values()]
    if placed:
        if not request.force:
            running = "1 task is" if len(placed) == 1 else f"{len(placed):,} tasks are"
            advice = "wait, cancel, or use --force to requeue"
            if any(attempt.job.runs_once for attempt in placed):
                advice += " batch tasks and end interactive and foreground ones"
            raise Conflict(f"{running} running; {advice}")
        ctl.journal.check_writable()
    ctl.journal.record(on_quiesce(ctl.cluster))
    if placed:
        await ctl.journal.commit([])
    await wait_until_over(ctl, placed, ctl.config.controller.kill_wait_s + _REPORT_S)
    await _wait_for_pools(ctl)
    return Nothing()


async def _wait_for_pools(ctl: Controller) -> None:
    """Their nodes are given back now, since nobody would do that later."""
    deadline = time.monotonic() + _GIVE_BACK_S
    while ctl.bursts.launches:
        if time.monotonic() > deadline:
            name = min(ctl.bursts.launches)
            raise Conflict(
                f"node {name} is still borrowed ({ctl.peers[name].burst_note}); try again, or"
                " leave it to the next controller with --force"
            )
        await asyncio.sleep(_LOOK_S)
