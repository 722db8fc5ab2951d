"""A progress bar for bytes that are read, sent or built, and the wait for a build."""

import os
import sys
import time
from typing import TYPE_CHECKING, NoReturn, Self

from dsec import api
from dsec.errors import DSecError
from libdsec.transport.blocking import Connection
from libdsec.transport.retry import WAIT_RETRY_S

if TYPE_CHECKING:
    from tqdm import tqdm

# A submission that is ready sooner gets no bar, and never loads tqdm.
_DELAY_S = 0.3
# The controller answers at once when the build ends, so this only paces the bar.
_REDRAW_S = 0.25


def bar_size() -> tuple[int, int]:
    """Columns and rows. On a terminal that gives its size as zero, tqdm would draw nothing."""
    columns, rows = os.get_terminal_size(sys.stderr.fileno())
    return (columns or 80) - 1, rows or 24


class ByteBar:
    """On standard error, if that is a terminal. It is gone at the end of the `with` block."""

    def __init__(self, delay_s: float = _DELAY_S) -> None:
        self.is_shown = sys.stderr.isatty()
        self._due = time.monotonic() + delay_s
        self._bar: tqdm[NoReturn] | None = None
        self._verb = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def report(self, verb: str, done_bytes: int, total_bytes: int) -> None:
        """A total of zero is unknown."""
        if not self.is_shown or time.monotonic() < self._due:
            return
        if self._bar is None:
            from tqdm import tqdm

            columns, rows = bar_size()
            self._bar = tqdm(
                desc=verb,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                leave=False,
                miniters=0,
                ncols=columns,
                nrows=rows,
            )
        self._bar.total = total_bytes or None
        if verb != self._verb or done_bytes < self._bar.n:
            self._verb = verb
            self._bar.set_description(verb, refresh=False)
            self._bar.reset()
        self._bar.update(done_bytes - self._bar.n)


def wait_for_build(
    connection: Connection, build: api.BuildInfo, verb: str, bar: ByteBar
) -> list[str]:
    """Returns its warnings."""
    query = api.BuildQuery(
        build_id=build.build_id, wait_s=_REDRAW_S if bar.is_shown else api.MAX_WAIT_S
    )
    while build.state in ("waiting", "running"):
        shown = verb if build.state == "running" else "Waiting for a node"
        bar.report(shown, build.done_bytes, build.total_bytes)
        build = connection.call(api.BUILD, query, retry_s=WAIT_RETRY_S)
    if build.state == "failed":
        raise DSecError(build.error)
    return build.warning.splitlines()
