"""Finds processes from the host, by a number of seconds to sleep that no other test has."""

import os
import random
from contextlib import suppress
from pathlib import Path


class Sleepers:
    def __init__(self):
        self.command = f"sleep {random.SystemRandom().randrange(10**6, 10**9)}"

    def __len__(self):
        """One that has been killed counts until it has got far enough to let go of its memory."""
        count, wanted = 0, f"{self.command} ".replace(" ", "\0").encode()
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                count += Path(f"/proc/{pid}/cmdline").read_bytes() == wanted
        return count
