"""Which of a cluster's addresses a connection uses, where it was given several.

A controller that is killed refuses connections, and the next address is tried. One that is frozen
or cut off says nothing, just like one that works on a long request. So while a call is under way
its controller is asked for its health now and then, and is left if another answers in its place.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from dsec.api import HEALTH
from dsec.home import socket_address
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.wire import CONNECT_TIMEOUT_S

# Together well under the time in which a standby takes over.
LOOK_S = 1.0
_PATIENCE_S = 2.0


class Addresses:
    def __init__(self, endpoint: Endpoint) -> None:
        self.all = endpoint.choices or (endpoint,)
        self.are_several = len(self.all) > 1
        self.current = self.all[0]
        self.connect_timeout_s = _PATIENCE_S if self.are_several else CONNECT_TIMEOUT_S

    def move_on(self, failed: Endpoint) -> None:
        """Of many calls that fail at one address, only the first moves the rest."""
        if failed is self.current:
            self.current = self.all[(self.all.index(failed) + 1) % len(self.all)]

    def find_successor(self, used: Endpoint) -> bool:
        """Whether `used` is silent and another serves, which is then current. It blocks."""
        for other in self.all:
            if other is not used and _serves(other) and not _serves(used):
                self.current = other
                return True
        return False

    @contextmanager
    def watching(self, used: Endpoint, connection: socket.socket) -> Iterator[None]:
        """For a blocking call, whose connection breaks once there is a successor."""
        if not self.are_several:
            yield
            return
        over = threading.Event()

        def watch() -> None:
            while not over.wait(LOOK_S):
                if self.find_successor(used) and not over.is_set():
                    with suppress(OSError):
                        # Not the method of a TLS socket, which is for its own thread.
                        socket.socket.shutdown(connection, socket.SHUT_RDWR)
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()


def unconnected(endpoint: Endpoint, timeout_s: float) -> HTTPConnection:
    host, port = endpoint.host, endpoint.port
    if endpoint.tls:
        return HTTPSConnection(host, port, timeout=timeout_s, context=endpoint.tls_context())
    return HTTPConnection(host, port, timeout=timeout_s)


def connect(http: HTTPConnection, endpoint: Endpoint) -> None:
    if endpoint.socket_path is None:
        http.connect()
        return
    http.sock = socket.socket(socket.AF_UNIX)
    http.sock.settimeout(http.timeout)
    with socket_address(endpoint.socket_path) as address:
        http.sock.connect(address)


def _serves(endpoint: Endpoint) -> bool:
    with suppress(OSError, HTTPException), closing(unconnected(endpoint, _PATIENCE_S)) as http:
        connect(http, endpoint)
        http.request("GET", f"{endpoint.path_prefix}{HEALTH.path}?ready=true")
        return http.getresponse().status == 200
    return False
