"""How a node and the rest of its cluster reach each other, on one host or across several."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from dsec.briefing import with_known_urls
from dsec.config import Config, load_config
from dsec.dsecslurmd import dialling, joining
from dsec.dsecslurmd.uplink import ANY_ADDRESS
from dsec.errors import InvalidRequest
from dsec.home import Home, NodeHome
from dsec.host_credentials import HostCredentials, address_of
from dsec.serving import serving
from dsec.tls import needs_tls, server_context

_ADDRESS = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII)


class Reach:
    def __init__(self, credentials: HostCredentials | None, listen: str, advertise: str) -> None:
        found = _ADDRESS.fullmatch(advertise)
        if advertise and not (found and 0 < int(found[2] or 1) < 65536):
            raise InvalidRequest(f"--advertise {advertise!r} is not HOST or HOST:PORT")
        self._credentials = credentials
        self._listen = listen
        self._host, self._port = found.groups("") if found else ("", "")

    async def settings(self, home: Home, node: NodeHome) -> Config:
        if self._credentials:
            return await joining.settings_of(home, node, self._credentials)
        return load_config(home.config)

    def dial(self, home: Home, node: NodeHome) -> dialling.Dial:
        if self._credentials:
            return dialling.by_tls(with_known_urls(self._credentials, node))
        return dialling.by_socket(home.socket)

    @asynccontextmanager
    async def serving(
        self, app: web.Application, node: NodeHome, settings: Config
    ) -> AsyncIterator[str]:
        """Yields the URL for `Hello.tcp_url`."""
        listen, credentials, pair = self._listen or settings.node.listen, self._credentials, None
        if credentials:
            listen = listen or (
                "[::]:0" if ":" in address_of(credentials.urls[0])[0] else "0.0.0.0:0"
            )
            pair = credentials.pair
        elif needs_tls(listen, on_loopback=settings.controller.tls_on_loopback):
            pair = joining.own_pair(node)
        async with serving(app, node.socket, listen, pair and server_context(pair)) as url:
            if pair is None:
                yield url
                return
            host, _, port = url.removeprefix("https://").rpartition(":")
            if listen.startswith(("0.0.0.0:", "[::]:")):
                urls = settings.controller.urls
                # Where there is one URL, it is of this host.
                named = _ADDRESS.match(urls[0].removeprefix("https://")) if len(urls) == 1 else None
                host = ANY_ADDRESS if credentials else named[1] if named else host
            yield f"https://{self._host or host}:{self._port or port}#{pair.fingerprint}"
