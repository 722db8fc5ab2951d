"""Cancels, stops, signals, holds, releases, requeues, retries, pauses or resumes tasks."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext

from dsec import link
from dsec.api import MAX_WAIT_S, Steered, Steering, TaskFilter
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.pause import set_paused
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.revive import find_ended, may_run_again, revive
from dsec.dsecctld.selection import Selection
from dsec.errors import InvalidRequest, PermissionDenied
from dsec.indices import IndexSet
from dsec.scheduler import jobs as events
from dsec.scheduler.model import Attempt, Job
from dsec.states import UNFINISHED, State

# Most scripts end at once on SIGTERM, and then the next `dq` should not show them.
_STOP_WAIT_S = 2

log = logging.getLogger(__name__)


async def steer(ctl: Controller, caller: Caller, request: Steering, receipt: Receipt) -> Steered:
    _check(View.of(ctl.projects, caller.principal), request)
    own = request.action in ("stop", "pause", "resume")
    selection = await Selection.of(ctl, caller.principal, request, own=own)
    if request.action in ("pause", "resume"):
        reply = await set_paused(ctl, selection, request.action == "pause")
        await ctl.journal.commit(receipt(reply))
        return reply
    stopped: list[Attempt] = []
    revives = request.action in ("requeue", "retry")
    async with ctl.catalog.lock if revives else nullcontext(), ctl.ending:
        revivals = await find_ended(ctl, selection, _ends_to_revive(request)) if revives else []
        ctl.journal.check_writable()
        counts = Counter({live.tasks: len(revival.attempts) for live, revival in revivals})
        targets = _live_targets(ctl, request, selection)
        for live, indices in targets if request.action == "release" else ():
            _check_may_release(caller.principal, live, indices, selection)
        for live, indices in targets:
            job = live.tasks
            if chosen := _unfinished(job, indices, selection):
                counts[job] += _act(ctl, caller.principal, request, job, chosen)
                if request.action in ("cancel", "stop", "requeue"):
                    stopped += [a for a in events.placed_among(job, chosen) if a.stopping]
        revive(ctl, revivals)
    _log(caller.principal.user, request, counts)
    reply = Steered(task_count=counts.total())
    await ctl.journal.commit(receipt(reply))
    await wait_until_over(ctl, stopped, MAX_WAIT_S if request.action == "stop" else _STOP_WAIT_S)
    return reply


async def wait_until_over(ctl: Controller, attempts: Collection[Attempt], timeout_s: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_s

    async def wait(attempt: Attempt) -> None:
        await ctl.watchers.wait(
            attempt.id.job_id,
            lambda: attempt.node.attempts.get(attempt.id) is not attempt,
            deadline - loop.time(),
        )

    for attempt in attempts:
        if attempt.node.connected:
            await wait(attempt)
    await ctl.journal.settle()


def _log(user: str, request: Steering, counts: Counter[Job]) -> None:
    for job, count in counts.items():
        # Trainers stop thousands of their own a second.
        if count and (request.action != "stop" or user != job.user):
            log.info("%s asked to %s %d tasks of job %d", user, request.action, count, job.id)


def _check(view: View, request: Steering) -> None:
    if not any(getattr(request, name) for name in TaskFilter.__struct_fields__):
        raise InvalidRequest(f"say which tasks to {request.action}: by id, user, name or state")
    if (request.action == "signal") != (request.signal is not None):
        raise InvalidRequest("the action `signal` needs a signal, and no other takes one")
    for user in request.users:
        if view.only_own and user != view.principal.user:
            raise PermissionDenied(f"only admins and projects' managers may steer {user!r}'s jobs")


def _check_may_release(
    principal: Principal, live: LiveJob, indices: IndexSet, selection: Selection
) -> None:
    job = live.tasks
    if principal.is_admin or principal.user != job.user or not job.admin_held:
        return
    if barred := _unfinished(job, indices & job.admin_held, selection):
        raise PermissionDenied(
            f"an admin or a manager has held task {live.header.id_of(barred.first)}, and only one"
            " of them may release it; nothing was released"
        )


def _live_targets(
    ctl: Controller, request: Steering, selection: Selection
) -> list[tuple[LiveJob, IndexSet]]:
    found = selection.live_jobs(ctl) if request.action != "retry" else []
    if request.action == "stop":
        return [(job, indices) for job, indices in found if job.header.terms.interactive]
    if request.action == "requeue":
        return [(job, indices) for job, indices in found if may_run_again(job.header, selection)]
    return found


def _ends_to_revive(request: Steering) -> set[State]:
    if request.states:
        return set(request.states) - UNFINISHED
    ends = set(State) - UNFINISHED
    return ends - {State.COMPLETED} if request.action == "retry" else ends


def _unfinished(job: Job, indices: IndexSet, selection: Selection) -> IndexSet:
    placed = events.placed_among(job, indices)
    found = IndexSet(attempt.id.task_index for attempt in placed if selection.allows(attempt.state))
    if selection.allows(State.PENDING):
        found |= job.waiting
    return found & indices


def _act(
    ctl: Controller, principal: Principal, request: Steering, job: Job, indices: IndexSet
) -> int:
    """Returns how many of these unfinished tasks the action applied to."""
    match request.action:
        case "cancel":
            ctl.journal.record(events.on_cancel(ctl.cluster, job, indices))
        case "stop":
            ctl.journal.record(events.on_finish(ctl.cluster, job, indices))
        case "hold":
            by_admin = principal.user != job.user
            begun = IndexSet(attempt.id.task_index for attempt in _begun(job, indices))
            changed = indices - begun - (job.admin_held if by_admin else events.holds(job))
            ctl.journal.record(events.on_hold(ctl.cluster, job, indices, by_admin=by_admin))
            return len(changed)
        case "release":
            if indices := indices & events.holds(job):
                ctl.journal.record(events.on_release(ctl.cluster, job, indices))
        case "requeue":
            indices = IndexSet(attempt.id.task_index for attempt in _begun(job, indices))
            ctl.journal.record(events.on_requeue(job, indices))
        case _:
            assert request.signal
            # A signal is not kept for a node that is away, so its tasks don't count.
            reached = [attempt for attempt in _begun(job, indices) if attempt.node.connected]
            for attempt in reached:
                order = link.Signal(
                    attempt=attempt.id, number=request.signal, recipients=request.recipients
                )
                ctl.journal.send(attempt.node.name, order)
            return len(reached)
    return len(indices)


def _begun(job: Job, indices: IndexSet) -> list[Attempt]:
    return [a for a in events.placed_among(job, indices) if a.state is not State.PENDING]
