"""Where benchmarks keep their files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def disk_folder() -> str:
    # /tmp is often in memory, where a commit to a database would cost nothing.
    return os.environ.get("DSEC_BENCH_DIR") or "/var/tmp"


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    with TemporaryDirectory(prefix=f"dsec-{name}-", dir=disk_folder()) as folder:
        yield Path(folder)
