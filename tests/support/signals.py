"""Makes a process of a cluster hang."""

import os
import signal
from contextlib import contextmanager, suppress


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
