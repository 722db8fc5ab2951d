"""The user's terminal, while a command in a sandbox has the use of it."""

import os
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dsec.commands.streams import STDERR, STDIN, STDOUT
from dsec.spec import Terminal


def terminal_size() -> Terminal:
    for descriptor in (STDIN, STDOUT, STDERR):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return Terminal(rows=rows, columns=columns)
    return Terminal()


def terminal_variables() -> dict[str, str]:
    kind = os.environ.get("TERM", "")
    return {"TERM": kind if kind and kind.isascii() else "xterm"}


@contextmanager
def raw_mode() -> Iterator[None]:
    """Every key, Ctrl-C too, is input: the terminal in the sandbox gives it its meaning."""
    if not os.isatty(STDIN):
        yield
        return
    saved = termios.tcgetattr(STDIN)
    try:
        # At once and with no flush, which would drop what was typed ahead.
        tty.setraw(STDIN, termios.TCSANOW)
        yield
    finally:
        with suppress(termios.error):  # It has hung up.
            termios.tcsetattr(STDIN, termios.TCSANOW, saved)
