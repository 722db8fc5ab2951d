import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from dsec import link
from dsec.dsecslurmd.uplink import Uplink, take_frame
from dsec.ids import AttemptId
from dsec.states import State
from dsec.units import MIB


def test_large_results_are_spread_over_frames_and_keep_their_order():
    outcome = link.Outcome(state=State.COMPLETED, ended_at=1, result=bytes(3 * MIB))
    reports = [link.Ended(attempt=AttemptId(1, index, 1), outcome=outcome) for index in range(4)]
    left, frames = list(reports), []
    while left:
        frames.append(msgspec.msgpack.decode(take_frame(left), type=list[link.Report]))
    assert frames == [reports[:3], reports[3:]]


async def test_all_that_has_gathered_is_sent_with_no_pause_between_frames():
    uplink, frames = Uplink(SimpleNamespace(backlog=1), None, None, None, None), asyncio.Queue()
    reports = [link.Refused(attempt=AttemptId(1, index, 1)) for index in range(200)]
    for report in reports:
        uplink._send(report)
    writing = asyncio.create_task(uplink._write(SimpleNamespace(send_bytes=frames.put)))
    sent = [await frames.get(), *(frames.get_nowait() for _ in range(frames.qsize()))]
    writing.cancel()
    decode = msgspec.msgpack.Decoder(list[link.Report]).decode
    assert len(sent) > 1
    assert [report for frame in sent for report in decode(frame)] == reports


@pytest.mark.parametrize("interactive", [False, True])
def test_only_a_scripts_end_takes_the_place_of_its_own_unsent_start(interactive):
    one, other = (AttemptId(1, index, 1) for index in range(2))
    attempt = SimpleNamespace(start=SimpleNamespace(interactive=interactive))
    uplink = Uplink(SimpleNamespace(attempts={one: attempt, other: attempt}), *[None] * 4)
    outcome = link.Outcome(state=State.COMPLETED, started_at=1, ended_at=2)
    starts = [link.Started(attempt=key, at=1) for key in (one, other)]
    ends = [link.Ended(attempt=key, outcome=outcome) for key in (other, one)]
    for report in (*starts, *ends):
        uplink._send(report)
    assert uplink._reports == [*(starts if interactive else starts[:1]), *ends]
