import uuid

import pytest

from tests.support.sandboxes import client, sandbox  # noqa: F401


@pytest.fixture
def name():
    """No registry takes a name that starts so, and so none is ever asked for it."""
    return f"_{uuid.uuid4().hex[:12]}"
