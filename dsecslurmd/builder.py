"""Runs the builder as a child of the node daemon, whose pid is its argument."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from dsec.fsmount.build.__main__ import main

_SET_PARENT_DEATH_SIGNAL = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    # When memory runs out it goes before the daemon does, and is ordered again.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
    sys.exit(main() if os.getppid() == int(sys.argv[1]) else 1)
