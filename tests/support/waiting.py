"""Tests wait for a condition, never for a fixed time. A timeout only ends a test that hangs."""

import os
import time

# For slow machines, such as an emulated one. It stretches every timeout in the suite.
TIME_SCALE = float(os.environ.get("DSEC_TEST_TIME_SCALE", "1"))
DEFAULT_TIMEOUT_S = 60


def scaled(seconds):
    return seconds * TIME_SCALE


def wait_until(condition, what=None, *, timeout_s=DEFAULT_TIMEOUT_S):
    """Call `condition` until it gives something true, and return that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + scaled(timeout_s)
    pause_s = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what or 'a condition'}; it is {value!r}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.2)
    return value
