import asyncio
import math

import pytest

from dsec.dsecslurmd.deadline import Deadline


async def sleep_under(first_s, *later_s, for_s):
    async with Deadline(first_s) as deadline:
        for seconds in later_s:
            deadline.set(seconds)
        await asyncio.sleep(for_s)


@pytest.mark.parametrize(
    "seconds", [(0.001,), (0,), (600, 0.001), (0.001, 0.02), (math.inf, 0.001), (600, 0, 0)]
)
async def test_the_last_time_that_was_set_ends_the_block(seconds):
    with pytest.raises(TimeoutError):
        await sleep_under(*seconds, for_s=600)


@pytest.mark.parametrize("later_s", [600, math.inf])
async def test_one_that_was_lifted_for_a_while_still_comes(later_s):
    steps = []

    async def lift_and_restore():
        async with Deadline(0.05) as deadline:
            deadline.set(later_s)
            await asyncio.sleep(0.1)
            steps.append("outlived its first time")
            deadline.set(0.001)
            await asyncio.sleep(600)

    with pytest.raises(TimeoutError):
        await lift_and_restore()
    assert steps == ["outlived its first time"]
