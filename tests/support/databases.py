"""With DSEC_TEST_DATABASE=postgresql, every test's controller keeps its state in PostgreSQL."""

import atexit
import os
from contextlib import ExitStack
from functools import cache

from benchmarks.harness.postgres import postgres

ON_POSTGRESQL = os.environ.get("DSEC_TEST_DATABASE") == "postgresql"


@cache
def shared_server():
    """It starts at its first use. A test that stops a server starts one of its own."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(postgres())


def with_database(config):
    """The text of a dsec.toml, or None for none."""
    if not ON_POSTGRESQL or "[database]" in (config or ""):
        return config
    return f"{config or ''}\n{shared_server().config(shared_server().new_database())}"
