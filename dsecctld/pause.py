"""Pauses and resumes tasks for a user. Their nodes do it, and the answer waits for their word.

Twice is the same as once, so a request that fails for some tasks can simply be sent again.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from dsec import link
from dsec.api import MAX_WAIT_S, Steered
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.selection import Selection
from dsec.errors import Conflict, DSecError, Unavailable
from dsec.scheduler.jobs import placed_among
from dsec.scheduler.model import Attempt
from dsec.states import STARTED

# Long enough for a node to dial again after either daemon has restarted.
_RETURN_S = 3


async def set_paused(ctl: Controller, selection: Selection, paused: bool) -> Steered:
    """Counts the tasks that are now so. Those that are yet to start, or end, are passed over."""
    attempts = [
        attempt
        for job, indices in selection.live_jobs(ctl)
        for attempt in placed_among(job.tasks, indices)
        if any(map(selection.allows, STARTED))
    ]
    await _wait_for_nodes(ctl, {attempt.node.name for attempt in attempts})
    ctl.journal.check_writable()
    answers: dict[Attempt, asyncio.Future[link.Rest | None]] = {}
    failures: dict[Attempt, DSecError] = {}
    before = {attempt: (attempt.rest, attempt.pause_cause) for attempt in attempts}
    for attempt in filter(_goes_on, attempts):
        node, peer = attempt.node.name, ctl.peers[attempt.node.name]
        # Until its node has spoken, nobody knows whether it has started, or is preempted.
        if not peer.outbox:
            failures[attempt] = Conflict(f"its node {node} is not responding")
        elif not peer.caught_up.is_set():
            failures[attempt] = Unavailable(f"its node {node} is still joining")
        elif attempt.state not in STARTED or not selection.allows(attempt.state):
            continue
        elif paused or not attempt.preempted:
            answers[attempt] = peer.outbox.expect_rest(attempt.id, paused=paused)
            # By way of the journal, so that it keeps its place among the scheduler's orders.
            ctl.journal.send(node, _order(attempt, paused))
        elif selection.ids and len(attempts) == 1:  # Among others, it is left to the scheduler.
            failures[attempt] = Conflict("it is preempted, and wakes by itself once there is room")
    if answers:
        await asyncio.wait(answers.values(), timeout=MAX_WAIT_S)
    count = unchanged_count = 0
    for attempt, answer in answers.items():
        rest = answer.result() if answer.done() else None
        if rest and not rest.error:
            count += 1
            unchanged_count += rest.state == "waking" or (rest.state, rest.cause) == before[attempt]
        elif _goes_on(attempt):
            failures[attempt] = (
                Conflict(rest.error)
                if rest
                else Unavailable(f"its node {attempt.node.name} has not confirmed it yet")
            )
    if failures := {attempt: why for attempt, why in failures.items() if _goes_on(attempt)}:
        raise _summary(ctl, failures, count, "pause" if paused else "resume")
    return Steered(task_count=count, unchanged_count=unchanged_count)


def _order(attempt: Attempt, paused: bool) -> link.Order:
    return (
        link.Pause(attempt=attempt.id, cause="user") if paused else link.Resume(attempt=attempt.id)
    )


def _goes_on(attempt: Attempt) -> bool:
    return attempt.node.attempts.get(attempt.id) is attempt and not attempt.stopping


async def _wait_for_nodes(ctl: Controller, names: Iterable[str]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_RETURN_S):
            for name in names:
                await ctl.peers[name].caught_up.wait()


def _summary(
    ctl: Controller, failures: dict[Attempt, DSecError], count: int, verb: str
) -> DSecError:
    # Where trying again would do more, the error is one that clients retry.
    attempt = max(failures, key=lambda attempt: isinstance(failures[attempt], Unavailable))
    task = ctl.jobs[attempt.id.job_id].header.id_of(attempt.id.task_index)
    message = f"can't {verb} task {task}: {failures[attempt]}"
    if (total := count + len(failures)) > 1:
        message += f"; {count:,} of the {total:,} tasks are {verb}d"
    return type(failures[attempt])(message)
