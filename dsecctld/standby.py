"""What answers on the socket of a controller that waits for the database, or for its turn.

Its TCP port stays closed, which sends nodes, clients and load balancers on to the next address.
"""

from contextlib import AsyncExitStack

from aiohttp import web

from dsec import __version__, api
from dsec.errors import Unavailable
from dsec.home import Home
from dsec.serving import add_route, new_app, serving
from dsec.units import KIB


class Standby:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._serving = AsyncExitStack()
        self._reason = ""

    async def answer(self, reason: str) -> None:
        """Anyone on the host may read `reason`."""
        was_silent, self._reason = not self._reason, reason
        if was_silent:
            await self._serving.enter_async_context(serving(self._app(), self._home.socket, ""))

    async def aclose(self) -> None:
        await self._serving.aclose()
        self._reason = ""

    def _app(self) -> web.Application:
        async def health(caller: None, query: api.HealthQuery) -> api.Health:
            if query.ready:
                raise Unavailable(self._reason)
            return api.Health(version=__version__, waiting=self._reason)

        async def refuse(http: web.Request) -> web.StreamResponse:
            raise Unavailable(self._reason)

        app = new_app(KIB)
        add_route(app, api.HEALTH, lambda http: None, health)
        app.router.add_route("*", "/{path:.*}", refuse)
        return app
