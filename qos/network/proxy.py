"""Takes the connections that DNS has led to the gateway, and passes on those for an allowed name.

The name is the one in a TLS hello, or in each HTTP request. The proxy looks it up by itself, from
the node, so a sandbox has no say in where it leads.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import h11

from dsec.allowlist import Name
from dsec.qos.network.addresses import Address
from dsec.qos.network.hello import HANDSHAKE, read_hello
from dsec.qos.network.http import HttpRelay, Streams, pipe
from dsec.qos.network.tenant import Tenant

# For a client to name its host. One that waits for the server to speak first is no HTTP client.
_NAMING_S = 10
_CONNECTING_S = 15
_ACCESS_DENIED_ALERT = bytes((21, 3, 3, 0, 2, 2, 49))


class Proxy:
    def __init__(
        self,
        tenant_at: Callable[[str], Tenant | None],
        is_guarded: Callable[[Address], bool],
        most_connections: Callable[[], int],
    ) -> None:
        self._tenant_at = tenant_at
        self._is_guarded = is_guarded
        self._most_connections = most_connections

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer, own = writer.get_extra_info("peername"), asyncio.current_task()
        tenant = self._tenant_at(peer[0]) if peer else None
        if not (tenant and own) or len(tenant.connections) >= self._most_connections():
            writer.transport.abort()
            return
        tenant.connections[own] = None
        try:
            with suppress(OSError, EOFError, h11.ProtocolError):
                port = writer.get_extra_info("sockname")[1]
                await self._converse(tenant, port, Streams(reader, writer))
                writer.close()
                await writer.wait_closed()
        except asyncio.CancelledError:
            pass  # It was cut. The server owns this task, and would log that as an error.
        finally:
            del tenant.connections[own]
            writer.transport.abort()

    async def _converse(self, tenant: Tenant, port: int, client: Streams) -> None:
        async with asyncio.timeout(_NAMING_S):
            first = await client.reader.readexactly(1)
            host, hello = await read_hello(client.reader) if first == HANDSHAKE else ("", None)
        if hello is None:
            relay = HttpRelay(client, first)
            while host := await relay.next_host(_NAMING_S):
                await self._relay_request(tenant, host, port, relay)
            return
        try:
            async with self._server(tenant, host, port, is_tls=True) as (_, server):
                server.writer.write(hello)
                await pipe(client, server)
        except PermissionError:
            client.writer.write(_ACCESS_DENIED_ALERT)

    async def _relay_request(self, tenant: Tenant, host: str, port: int, relay: HttpRelay) -> None:
        try:
            async with self._server(tenant, host, port, is_tls=False) as (name, server):
                await relay.exchange(server, name.mirror)
        except PermissionError:
            await relay.fail(403, f"the sandbox's network rules don't allow {host}:{port}")
        except (OSError, h11.RemoteProtocolError) as error:
            cause = str(error) or "no answer"
            await relay.fail(502, f"the node can't reach {host}:{port}: {cause}")

    @asynccontextmanager
    async def _server(
        self, tenant: Tenant, host: str, port: int, is_tls: bool
    ) -> AsyncIterator[tuple[Name, Streams]]:
        """Raises `PermissionError` if it is not allowed."""
        own = asyncio.current_task()
        assert own
        if not (name := tenant.admit(host, port)):
            raise PermissionError
        tenant.connections[own] = host, port
        try:
            async with asyncio.timeout(_CONNECTING_S):
                if name.mirror and not is_tls:
                    server = await _connect_to_mirror(name)
                else:
                    server = await self._connect(tenant, name, host)
        except OSError as error:
            if not isinstance(error, PermissionError):
                tenant.denied.add(f"{host}:{port} (unreachable)")
            raise
        try:
            yield name, server
        finally:
            server.writer.transport.abort()

    async def _connect(self, tenant: Tenant, name: Name, host: str) -> Streams:
        if name.is_trusted:
            return Streams(*await asyncio.open_connection(name.address or host, name.port))
        loop, failure = asyncio.get_running_loop(), None
        async with tenant.lookups:
            answers = await loop.getaddrinfo(host, name.port, type=socket.SOCK_STREAM)
        for *_, found in answers:
            address = ip_address(found[0])
            if not (self._is_guarded(address) or tenant.allowed.denies(address.packed, name.port)):
                try:
                    return Streams(*await asyncio.open_connection(str(address), name.port))
                except OSError as error:
                    failure = error
        if failure is None:
            tenant.denied.add(f"{host}:{name.port}")
        raise failure or PermissionError


async def _connect_to_mirror(name: Name) -> Streams:
    url = urlsplit(name.mirror)
    host = name.address or url.hostname
    if url.scheme == "http":
        return Streams(*await asyncio.open_connection(host, url.port or 80))
    port = url.port or 443
    return Streams(
        *await asyncio.open_connection(host, port, ssl=True, server_hostname=url.hostname)
    )
