import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.errors import Unauthenticated
from dsec.ids import AttemptId
from dsec.tickets import sign_ticket, verify_ticket

KEY = b"k" * 32
ATTEMPT = AttemptId(12, 3, 1)
TICKET = sign_ticket(KEY, ATTEMPT, expires_at=1000)


def test_a_ticket_names_its_sandbox_until_it_expires():
    assert verify_ticket(KEY, TICKET, now=1000) == ATTEMPT
    with pytest.raises(Unauthenticated, match="expired"):
        verify_ticket(KEY, TICKET, now=1001)


def test_another_nodes_ticket_is_refused():
    with pytest.raises(Unauthenticated):
        verify_ticket(b"other", TICKET, now=0)


def test_a_node_that_has_no_key_yet_accepts_no_ticket():
    with pytest.raises(Unauthenticated):
        verify_ticket(b"", sign_ticket(b"", ATTEMPT, expires_at=1000), now=0)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(TICKET) - 1), st.text(max_size=3))
def test_a_changed_ticket_is_refused(place, text):
    changed = TICKET[:place] + text + TICKET[place + 1 :]
    if changed != TICKET:
        with pytest.raises(Unauthenticated):
            verify_ticket(KEY, changed, now=0)
