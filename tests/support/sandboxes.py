"""What the tests of the Python client share. Those in `e2e/` get the fixtures by name."""

import asyncio
import inspect

import pytest

from libdsec import DSecClient
from tests.support.waiting import DEFAULT_TIMEOUT_S, scaled


@pytest.fixture
async def client(cluster):
    async with DSecClient(cluster.url) as client:
        yield client


@pytest.fixture
async def sandbox(client):
    async with await client.run_container() as sandbox:
        yield sandbox


async def eventually(condition):
    """`wait_until` for an event loop. The condition may be async."""
    async with asyncio.timeout(scaled(DEFAULT_TIMEOUT_S)):
        while not (value := await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.01)
    return value


async def succeeds(sandbox, command):
    return (await sandbox.run_shell(command)).exit_code == 0


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)
