import msgspec

from dsec import link
from dsec.dsecslurmd.uplink import take_frame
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
