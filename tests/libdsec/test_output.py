"""The races of reading output, each as the answers that the daemons would give in turn."""

from datetime import UTC, datetime

import pytest

from dsec import api
from dsec.errors import NotFound, Unauthenticated, Unavailable
from dsec.states import State
from libdsec.output import Call, Notice, read_output

NOW = datetime(2025, 6, 30, tzinfo=UTC)
TICKET = api.Ticket(url="unix:///node.sock", token="t", expires_at=NOW)


def chunk(data=b"", offset=0, *, attempt=1, end=False, ticket=None):
    return api.OutputChunk(attempt=attempt, offset=offset, data=data, end=end, ticket=ticket)


def task(state, attempts=1):
    who = {"id": "1", "job_id": 1, "index": None, "name": "n", "user": "u"}
    info = api.TaskInfo(**who, state=state, attempts=attempts, submitted_at=NOW)
    return api.TaskDetail(task=info, attempts=[])


def read(*answers, follow=True):
    """What was shown, and the daemon and offset of each request for output."""
    reading = read_output(api.TaskRef(job_id=1, index=0), "stdout", follow=follow)
    left, shown, asked, answer = list(answers), [], [], None
    while True:
        try:
            step = reading.send(answer)
        except StopIteration:
            assert not left
            return shown, asked
        answer = left.pop(0) if isinstance(step, Call) else None
        if isinstance(step, bytes | Notice):
            shown.append(step)
        elif isinstance(step, Call) and step.route is not api.TASK:
            asked.append(("node" if step.ticket else "controller", step.request.offset))


@pytest.mark.parametrize("interruption", [NotFound("gone"), Unauthenticated("expired")])
def test_the_controller_takes_over_where_the_node_left_off(interruption):
    shown, asked = read(
        chunk(attempt=0),
        chunk(ticket=TICKET),
        chunk(b"ab"),
        interruption,
        chunk(b"cd", 2, end=True),
        task(State.COMPLETED),
    )
    assert shown == [b"ab", b"cd"]
    assert asked[2:] == [("node", 0), ("node", 2), ("controller", 2)]


def test_dropped_bytes_are_counted_where_they_were():
    shown, _ = read(chunk(b"head"), chunk(b"tail", 1004, end=True), follow=False)
    assert shown == [b"head", Notice("1,000 bytes were dropped here"), b"tail"]


def test_following_goes_on_from_the_start_of_the_next_attempt():
    shown, asked = read(
        chunk(b"one", end=True),
        task(State.PENDING),
        task(State.RUNNING, attempts=2),
        chunk(b"two", attempt=2, end=True),
        task(State.COMPLETED, attempts=2),
    )
    assert shown == [b"one", Notice("attempt 2 begins"), b"two"]
    assert asked == [("controller", 0)] * 2


def test_a_node_that_is_away_is_waited_for_and_mentioned_once():
    away = [chunk(ticket=TICKET), Unavailable("no")]
    shown, _ = read(*away, *away, chunk(b"all", end=True), task(State.COMPLETED))
    assert [type(step) for step in shown] == [Notice, bytes]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([chunk(ticket=TICKET), Unavailable("no")], "does not answer"),
        ([chunk(ticket=TICKET), Unauthenticated("expired")], "refuses a new ticket"),
        ([chunk()], "can't be reached from here"),
    ],
)
def test_without_following_a_node_out_of_reach_is_an_error_and_not_empty_output(answers, cause):
    with pytest.raises(Unavailable, match=cause):
        read(*answers, follow=False)


def test_without_following_a_task_that_never_stops_writing_is_left():
    full = b"y" * 2**20
    chunks = [chunk(full), chunk(full, 10**8), chunk(full, 10**9)]
    shown, _ = read(chunk(ticket=TICKET), *chunks, follow=False)
    assert shown.count(full) == 3
