"""A blocking connection to one daemon. It loads neither asyncio nor aiohttp, to start fast."""

import socket
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Self

from dsec.api import Reply, Request, Route
from dsec.errors import DSecError
from dsec.home import socket_address
from dsec.units import MIB
from libdsec.transport.endpoint import find_endpoint
from libdsec.transport.retry import DEFAULT_RETRY_S, Retry
from libdsec.transport.wire import CONNECT_TIMEOUT_S, HttpRequest, decode_reply, encode_request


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
        kind = HTTPSConnection if self._endpoint.tls else HTTPConnection
        self._http = kind(self._endpoint.host, self._endpoint.port, timeout=CONNECT_TIMEOUT_S)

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
        retry_s = self._retry_s if retry_s is None else retry_s
        retry = Retry(self._endpoint, message, retry_s, has_answered=self._has_answered)
        while True:
            connected = False
            try:
                self._connect()
                connected = True
                status, body = self._exchange(message)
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
                self.close()  # Its answer would be taken for the next call's.
                raise
            time.sleep(pause_s)

    def _connect(self) -> None:
        if self._http.sock is not None:
            return
        if self._endpoint.socket_path is None:
            self._http.connect()
            return
        self._http.sock = socket.socket(socket.AF_UNIX)
        self._http.sock.settimeout(CONNECT_TIMEOUT_S)
        with socket_address(self._endpoint.socket_path) as address:
            self._http.sock.connect(address)

    def _exchange(self, message: HttpRequest) -> tuple[int, bytes]:
        self._http.sock.settimeout(message.timeout_s)
        # In pieces, so that the timeout bounds a stall and not the whole upload.
        body = memoryview(message.body or b"")
        pieces = [body[start : start + MIB] for start in range(0, len(body), MIB)]
        cut_short = False
        try:
            self._http.request(message.method, message.target, pieces or None, message.headers)
        except (BrokenPipeError, ConnectionResetError):
            cut_short = True  # A daemon that refuses a body stops reading it, and says why.
        response = self._http.getresponse()
        answer = response.status, response.read()
        if cut_short:
            self.close()
        return answer
