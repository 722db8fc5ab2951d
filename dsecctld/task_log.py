"""The controller's line about the end of an attempt. It starts with the id, as the nodes' do."""

import logging

from dsec.scheduler.decisions import Conclude
from dsec.states import State

log = logging.getLogger(__name__)


def log_end(end: Conclude, user: str) -> None:
    state = end.outcome.state
    log.log(
        logging.WARNING if state in (State.BOOT_FAIL, State.NODE_FAIL) else logging.INFO,
        "%s: %s's attempt on %s ended as %s%s; the task is %s",
        *(end.attempt, user, end.node, state),
        # Quoted, since it may hold the user's text.
        f" ({end.outcome.reason!r})" if end.outcome.reason else "",
        end.state,
    )
