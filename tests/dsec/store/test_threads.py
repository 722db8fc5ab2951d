import subprocess
import sys
import threading

import pytest

from dsec.store.threads import in_threads
from tests.support.waiting import scaled

GIVES_UP = """
import asyncio, contextlib, threading
from dsec.errors import Unavailable
from dsec.store.threads import in_threads, off_loop

began = threading.Event()

def hang(_):
    began.set()
    threading.Event().wait()

with contextlib.suppress(Unavailable):
    asyncio.run(off_loop(lambda: list(in_threads(hang, range(9), 2)), 0.01))
began.wait()
"""


def test_calls_that_hang_do_not_hold_up_an_exit():
    subprocess.run([sys.executable, "-c", GIVES_UP], check=True, timeout=scaled(20))


def test_results_keep_their_order_and_nothing_runs_on_after_an_error():
    before = set(threading.enumerate())
    results = in_threads(lambda number: 60 // number, [*range(6, -1, -1), *range(1, 99)], 3)
    assert [next(results) for _ in range(6)] == [10, 12, 15, 20, 30, 60]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert set(threading.enumerate()) <= before
