"""Half of the next sandbox, made ahead: a clone with its namespaces and its mounts.

A trainer asks for one sandbox after another of the same kind, and waits for each. The spare has no
cgroup and has never run anything, and it exits by itself if the daemon does.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dsec.backends.agent.channel import Channel
from dsec.errors import DSecError
from dsec.plan import Plan, RunPlan

# No spare is made during a burst, nor beside the first command of the sandbox before it.
_QUIET_S = 0.02
# It keeps layers mounted, so it is not kept for long.
_KEPT_S = 5

log = logging.getLogger(__name__)


class Clone(NamedTuple):
    # It suits a sandbox whose own first steps would have had the same effect.
    kind: Hashable
    channel: Channel


class Spare:
    def __init__(self, folder: Path, run: RunPlan, release: Callable[[], None]) -> None:
        """`release` lets go of whatever making a clone took hold of."""
        self._folder = folder
        self._run = run
        self._release = release
        self._clone: Clone | None = None
        self._make: Callable[[str], Awaitable[Clone]] | None = None
        self._renew_at = 0.0
        self._changed = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    def take(self, kind: Hashable, folder: str) -> Channel | None:
        """If it is of this kind, it is the caller's, and its folder is now `folder`."""
        clone = self._clone
        if clone is None or clone.kind != kind or clone.channel.closed.is_set():
            return None
        os.rename(self._folder, folder)
        self._clone = None
        return clone.channel

    def renew(self, make: Callable[[str], Awaitable[Clone]]) -> None:
        """Once this has not been called for a moment, have `make` put a clone in a folder."""
        self._make, self._renew_at = make, asyncio.get_running_loop().time() + _QUIET_S
        self._changed.set()
        if self._keeper is None:
            self._keeper = asyncio.create_task(self._keep())

    async def close(self) -> None:
        """It also removes the folder that a killed daemon left."""
        if keeper := self._keeper:
            keeper.cancel()
            await asyncio.wait([keeper])
        await self._discard()

    async def _keep(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            while (left_s := self._renew_at - clock()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(left_s)
            make, self._make = self._make, None
            self._changed.clear()
            await self._discard()
            try:
                if make:
                    self._folder.mkdir(0o700)
                    self._clone = await make(str(self._folder))
            except (OSError, DSecError) as error:
                log.debug("no spare sandbox: %s", error)  # A real start will meet it, and say so.
            with suppress(TimeoutError):
                async with asyncio.timeout(_KEPT_S if make else None):
                    await self._changed.wait()

    async def _discard(self) -> None:
        clone, self._clone = self._clone, None
        if clone:
            clone.channel.close()
        if os.path.lexists(self._folder):  # noqa: ASYNC240
            plan = Plan()
            plan.remove_tree(str(self._folder))
            try:
                await self._run(plan)
            except (OSError, DSecError) as error:
                log.warning("can't remove %s: %s", self._folder, error)
        self._release()
