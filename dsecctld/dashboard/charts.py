"""The cluster's throughput and use over time. Like the metrics, they name no user and no job."""

import asyncio
import time
from itertools import groupby, takewhile
from statistics import fmean
from typing import Annotated

from msgspec import Meta

from dsec.api import Report, Route
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.dashboard.state import HISTORY_S, SAMPLE_S, Sample
from dsec.dsecctld.identity import Caller
from dsec.spec import Record
from dsec.states import OWN_FAILURES, PLATFORM_FAILURES, State

_POINTS = 150


class Span(Record, frozen=True, kw_only=True):
    span_s: Annotated[int, Meta(ge=1, le=HISTORY_S)]


class Point(Report, frozen=True, kw_only=True):
    """Means over the time from `since` to `at`. The ends are in tasks a second."""

    since: float
    at: float
    completed: float
    failed: float
    lost: float
    placed: float
    cpu: float
    memory: float


CHARTS = Route("GET", "/data/charts", Span, list[Point])


async def keep_samples(ctl: Controller) -> None:
    while True:
        ctl.dashboard.samples.append(_sample(ctl))
        await asyncio.sleep(SAMPLE_S)


def _sample(ctl: Controller) -> Sample:
    ended = ctl.journal.ended
    nodes = [node for node in ctl.cluster.nodes.values() if node.connected]
    cpu_millis = sum(min(node.used.cpu_millis, node.offer.cpu_millis) for node in nodes)
    # What is reserved, and what the tasks that reserve nothing really use.
    free_bytes = sum(max(n.reservable_memory_bytes - n.used.memory_bytes, 0) for n in nodes)
    memory_bytes = sum(node.offer.memory_bytes for node in nodes)
    return Sample(
        at=time.time(),
        completed=ended[State.COMPLETED],
        failed=sum(ended[state] for state in OWN_FAILURES),
        lost=sum(ended[state] for state in PLATFORM_FAILURES),
        placed=sum(len(node.attempts) for node in nodes),
        cpu=cpu_millis / (sum(node.offer.cpu_millis for node in nodes) or 1),
        memory=(memory_bytes - free_bytes) / (memory_bytes or 1),
    )


async def show_charts(ctl: Controller, caller: Caller, request: Span) -> list[Point]:
    start, step_s = time.time() - request.span_s, max(request.span_s / _POINTS, SAMPLE_S)
    samples = [*takewhile(lambda sample: sample.at >= start, reversed(ctl.dashboard.samples))]
    if not samples:
        return []
    last, points = samples.pop(), []
    # By the clock, so that the past keeps its shape from one request to the next.
    for _, found in groupby(reversed(samples), lambda sample: sample.at // step_s):
        group = list(found)
        if (seconds := group[-1].at - last.at) > 0:
            points.append(
                Point(
                    since=last.at,
                    at=group[-1].at,
                    completed=(group[-1].completed - last.completed) / seconds,
                    failed=(group[-1].failed - last.failed) / seconds,
                    lost=(group[-1].lost - last.lost) / seconds,
                    placed=fmean(sample.placed for sample in group),
                    cpu=fmean(sample.cpu for sample in group),
                    memory=fmean(sample.memory for sample in group),
                )
            )
        last = group[-1]
    return points
