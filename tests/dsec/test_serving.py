import pytest

from dsec.errors import InvalidRequest
from dsec.serving import new_app, serving


@pytest.mark.parametrize("listen", ["", "6817", "localhost:http"])
async def test_a_server_that_could_be_reached_nowhere_does_not_start(listen):
    with pytest.raises(InvalidRequest, match="write HOST:PORT"):
        async with serving(new_app(1), None, listen):
            pass
