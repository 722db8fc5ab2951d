"""What the gateways to other protocols share: a client for each caller's token, and serving."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec
from aiohttp import web

from dsec.serving import serving
from libdsec import DSecClient, InvalidRequest, LimitExceeded, Unauthenticated

Body = TypeVar("Body")

# Each has connections of its own.
MAX_TOKENS = 1024


class Clients:
    """A gateway has no rights of its own: the cluster judges each call by its caller's token."""

    def __init__(self) -> None:
        self._by_token: dict[str, DSecClient] = {}

    async def of(self, token: str, how_to_give_one: str) -> DSecClient:
        # With none, the controller's socket would take the caller for the gateway's user.
        if not (token := token.strip()):
            raise Unauthenticated(f"the gateway needs a DSec token; {how_to_give_one}")
        if token not in self._by_token:
            await (client := DSecClient(token=token)).open()
            try:
                await _check(client)
                await self._make_room()
                self._by_token.setdefault(token, client)
            finally:
                if self._by_token.get(token) is not client:
                    await client.close()
        return self._by_token[token]

    async def close(self) -> None:
        while self._by_token:
            await self._by_token.popitem()[1].close()

    async def _make_room(self) -> None:
        if len(self._by_token) < MAX_TOKENS:
            return
        for token, client in list(self._by_token.items()):
            try:
                await _check(client)
            except Unauthenticated:
                self._by_token.pop(token, None)
                await client.close()
        if len(self._by_token) >= MAX_TOKENS:
            raise LimitExceeded(f"a gateway serves {MAX_TOKENS:,} tokens at most")


async def _check(client: DSecClient) -> None:
    await client.list_sandboxes(name="(none)")


def decode(data: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"bad request: {error}") from None


def listen_option(default: str) -> Callable[[Any], Any]:
    help_text = "Where to serve. Port 0 takes a free one."
    return click.option(
        "--listen", default=default, show_default=True, metavar="HOST:PORT", help=help_text
    )


async def serve(app: web.Application, listen: str) -> None:
    """Prints its URL once it is ready, and serves until it is cancelled."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    async with DSecClient():
        pass  # Fails now if there is no cluster.
    async with serving(app, None, listen, ends_with_caller=True) as url:
        click.echo(url)
        await asyncio.Event().wait()
