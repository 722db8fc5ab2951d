"""Which controller an ingress uses, where there is a standby.

One that is frozen or cut off leaves its connections open, and an ingress's callers know of no other
address. So the ingress looks out for them, as a client does that was given several.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from dsec.api import HEALTH
from dsec.tls import CONTROLLER_NAME

_LOOK_S = 1
_PATIENCE = aiohttp.ClientTimeout(total=2)


class Controllers:
    def __init__(
        self, urls: list[str], session: aiohttp.ClientSession, tls: ssl.SSLContext
    ) -> None:
        # The one that last answered comes first.
        self.urls = [url.rstrip("/") for url in urls]
        self.tls = tls
        self._session = session
        # The address that each request under way uses, by what would end the request.
        self._under_way: dict[asyncio.Timeout, str] = {}

    def prefer(self, url: str) -> None:
        self.urls.sort(key=url.__ne__)

    @asynccontextmanager
    async def using(self, url: str) -> AsyncIterator[None]:
        """Raises `TimeoutError` once that one is silent and another serves."""
        async with asyncio.timeout(None) as ending:
            self._under_way[ending] = url
            try:
                yield
            finally:
                self._under_way.pop(ending, None)

    async def look_out(self) -> None:
        while len(self.urls) > 1:
            before = set(self._under_way)
            await asyncio.sleep(_LOOK_S)
            for used in {self._under_way[each] for each in before & self._under_way.keys()}:
                if successor := await self._successor_of(used):
                    self.prefer(successor)
                    for ending in [each for each, url in self._under_way.items() if url == used]:
                        del self._under_way[ending]
                        ending.reschedule(0)

    async def _successor_of(self, used: str) -> str:
        for other in list(self.urls):
            if other != used and await self._serves(other) and not await self._serves(used):
                return other
        return ""

    async def _serves(self, url: str) -> bool:
        with suppress(aiohttp.ClientError, OSError):
            async with self._session.get(
                f"{url}{HEALTH.path}?ready=true",
                ssl=self.tls,
                server_hostname=CONTROLLER_NAME,
                timeout=_PATIENCE,
            ) as answer:
                await answer.read()
                return answer.status == 200
        return False
