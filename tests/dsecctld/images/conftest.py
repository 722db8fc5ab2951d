import logging

import pytest
from aiohttp import web

from tests.dsecctld.images.shelf import Registry


@pytest.fixture
async def registry():
    registry, app = Registry(), web.Application()
    app.router.add_get("/v2/{name}/manifests/{tag}", registry.manifest)
    # Clients try TLS first, which a plain server would log as an error.
    quiet = logging.Logger("registry", logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, logger=quiet)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    registry.host = f"127.0.0.1:{runner.addresses[0][1]}"
    yield registry
    registry.open.set()
    await runner.cleanup()
