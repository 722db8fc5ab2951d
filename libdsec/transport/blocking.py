"""A blocking connection to one daemon. It loads neither asyncio nor aiohttp, to start fast."""

import ssl
import time
from collections.abc import Callable, Iterable
from http.client import HTTPException, IncompleteRead
from typing import Self

from dsec.api import Reply, Request, Route
from dsec.errors import DSecError
from dsec.units import MIB
from libdsec.transport.endpoint import find_endpoint
from libdsec.transport.failover import Addresses, connect, unconnected
from libdsec.transport.retry import DEFAULT_RETRY_S, Retry
from libdsec.transport.wire import HttpRequest, decode_reply, encode_request


class _LocalFailure(Exception):
    """Carries an `OSError` of the caller's past the retries, which are for the connection's."""


class Connection:
    """Connects at the first call, and stays connected. For one thread at a time.

    Once the daemon has been reached, a call outlasts its absence for up to `retry_s`.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, retry_s: float = DEFAULT_RETRY_S
    ) -> None:
        self._endpoint = find_endpoint(url, token)
        self.url = self._endpoint.url
        self._retry_s = retry_s
        self._has_answered = False
        self._addresses = Addresses(self._endpoint)
        self._used = self._addresses.current
        self._http = unconnected(self._used, self._addresses.connect_timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def call(
        self, route: Route[Request, Reply], request: Request, *, retry_s: float | None = None
    ) -> Reply:
        """The daemon's reply, or the `DSecError` that it raised."""
        message = encode_request(self._endpoint, route, request)
        # In pieces, so that the timeout bounds a stall and not the whole upload.
        body = memoryview(message.body or b"")
        pieces = [body[start : start + MIB] for start in range(0, len(body), MIB)]
        return self._persist(route, message, lambda: self._exchange(message, pieces), retry_s)

    def put(
        self,
        route: Route[Request, Reply],
        request: Request,
        size_bytes: int,
        pieces: Callable[[], Iterable[bytes]],
    ) -> Reply:
        """Like `call`, with a body that `pieces` gives from its start, for each try."""
        message = encode_request(self._endpoint, route, request)
        message.headers["Content-Length"] = str(size_bytes)
        return self._persist(route, message, lambda: self._exchange(message, pieces()), None)

    def download(
        self,
        route: Route[Request, bytes],
        request: Request,
        write: Callable[[bytes, int, int], None],
    ) -> None:
        """`write` gets each piece once, with how many bytes of how many have come."""
        message = encode_request(self._endpoint, route, request)
        written_bytes = 0

        def exchange() -> tuple[int, bytes]:
            nonlocal written_bytes
            self._http.sock.settimeout(message.timeout_s)
            self._http.request(message.method, message.target, None, message.headers)
            response = self._http.getresponse()
            if response.status != 200:
                return response.status, response.read()
            total_bytes, read_bytes = response.length or 0, 0
            while piece := response.read(MIB):
                read_bytes += len(piece)
                if read_bytes > written_bytes:
                    try:
                        write(piece[written_bytes - read_bytes :], read_bytes, total_bytes)
                    except OSError as error:
                        raise _LocalFailure(error) from None
                    written_bytes = read_bytes
            if read_bytes < total_bytes:
                raise IncompleteRead(b"", total_bytes - read_bytes)
            return response.status, b""

        try:
            self._persist(route, message, exchange, None)
        except _LocalFailure as failure:
            raise failure.args[0] from None

    def _persist(
        self,
        route: Route[Request, Reply],
        message: HttpRequest,
        exchange: Callable[[], tuple[int, bytes]],
        retry_s: float | None,
    ) -> Reply:
        retry_s = self._retry_s if retry_s is None else retry_s
        retry = Retry(self._endpoint, message, retry_s, has_answered=self._has_answered)
        while True:
            connected = False
            try:
                self._connect()
                connected = True
                try:
                    with self._addresses.watching(self._used, self._http.sock):
                        status, body = exchange()
                except BaseException:
                    self.close()  # What is left of it would be taken for the next call's.
                    raise
                self._has_answered = True
                return decode_reply(self._endpoint, route, status, body)
            except DSecError as error:
                pause_s = retry.after_refusal(error)
            except (OSError, HTTPException) as error:
                self.close()
                if isinstance(error, OSError) and not connected:
                    pause_s = retry.after_no_connection(error)
                else:
                    pause_s = retry.after_drop(error)
            except KeyboardInterrupt:
                self.close()
                raise
            self._addresses.move_on(self._used)
            time.sleep(pause_s)

    def _connect(self) -> None:
        if self._used is not self._addresses.current:
            self.close()
            self._used = self._addresses.current
            self._http = unconnected(self._used, self._addresses.connect_timeout_s)
        if self._http.sock is None:
            connect(self._http, self._used)

    def _exchange(
        self, message: HttpRequest, pieces: Iterable[bytes | memoryview]
    ) -> tuple[int, bytes]:
        self._http.sock.settimeout(message.timeout_s)
        cut_short = False
        try:
            self._http.request(message.method, message.target, pieces or None, message.headers)
        except (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            cut_short = True  # A daemon that refuses a body stops reading it, and says why.
        response = self._http.getresponse()
        answer = response.status, response.read()
        if cut_short:
            self.close()
        return answer
