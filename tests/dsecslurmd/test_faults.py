from dsec.dsecslurmd.faults import Faults
from dsec.link import Outcome
from dsec.states import State


class Forgetful:
    """As the layer server is, once the sandbox's agent has gone."""

    async def failure(self, name):
        return ""


async def test_a_failed_read_decides_the_outcome_even_after_the_server_has_forgotten_it():
    faults = Faults(Forgetful(), "1.0.1", lambda grace_s, verdict: None, guard_fault=lambda: "")
    own = Outcome(state=State.TIMEOUT, started_at=1, ended_at=2, result=b"1")
    assert await faults.judge(own) == own
    faults.end_attempt("can't read layer")
    judged = await faults.judge(own)
    assert (judged.state, judged.result) == (State.NODE_FAIL, None)
