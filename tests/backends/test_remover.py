"""Sandboxes that end together are removed together, and fail apart."""

import asyncio
import errno

from dsec.backends.container.remover import Remover
from dsec.qos.freezer import Freezer

NAMES = ("first", "stuck", "third")


async def remove_all(tmp_path, is_stuck):
    """Which sandboxes each plan that worked had removed, and the error for each sandbox."""
    plans = []

    async def run(plan):
        names = [name for name in NAMES if f"/sandboxes/{name}".encode() in bytes(plan)]
        if is_stuck and "stuck" in names:
            raise OSError(errno.EBUSY, "busy")
        plans.append(names)

    remover = Remover(run, ["/cgroups"], Freezer("unused", tmp_path / "ledger"), "/sandboxes")
    for name in NAMES:
        remover.expect(name, [f"/cgroups/{name}"])
    return plans, await asyncio.gather(*map(remover.remove, NAMES), return_exceptions=True)


async def test_they_share_one_plan(tmp_path):
    assert await remove_all(tmp_path, is_stuck=False) == ([list(NAMES)], [None] * 3)


async def test_one_that_is_stuck_keeps_no_other(tmp_path):
    plans, errors = await remove_all(tmp_path, is_stuck=True)
    assert sorted(plans) == [["first"], ["third"]]
    assert [error and error.errno for error in errors] == [None, errno.EBUSY, None]
