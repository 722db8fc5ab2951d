"""Acts inside a network namespace: in this thread as root, and else in a child process."""

import ctypes
import fcntl
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dsec.plan import Namespace

_GET_OWNER = 0xB701
OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def inside(namespace: int) -> Iterator[None]:
    """For root. Nothing may be awaited within."""
    own = os.open(OWN, os.O_RDONLY)
    try:
        _checked(_libc.setns(namespace, Namespace.NETWORK))
        yield
    finally:
        _checked(_libc.setns(own, Namespace.NETWORK))
        os.close(own)


def new_namespace(beside: int, settings: dict[str, object]) -> int:
    """It has the owner of `beside`. `settings` are below /proc/sys/net, and may be missing."""

    def make() -> int:
        _checked(_libc.unshare(Namespace.NETWORK))
        for name, value in settings.items():
            if (path := Path("/proc/sys/net", name)).exists():
                path.write_text(str(value))
        return os.open(OWN, os.O_RDONLY)

    return _descriptor_from(beside, make)


def socket_in(namespace: int, family: int, kind: int, protocol: int = 0) -> socket.socket:
    made = _descriptor_from(namespace, lambda: socket.socket(family, kind, protocol).detach())
    return socket.socket(family, kind, protocol, made)


def _descriptor_from(namespace: int, make: Callable[[], int]) -> int:
    if os.geteuid() == 0:
        with inside(namespace):
            return make()
    # No process can leave a user namespace again.
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if (child := os.fork()) == 0:
                _make_and_exit(namespace, make, theirs)
        _, descriptors, _, _ = socket.recv_fds(ours, 1, 1, socket.MSG_CMSG_CLOEXEC)
    number = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not descriptors:
        raise OSError(number, os.strerror(number))
    return descriptors[0]


def _make_and_exit(namespace: int, make: Callable[[], int], parent: socket.socket) -> None:
    number = 0
    try:
        _checked(_libc.setns(fcntl.ioctl(namespace, _GET_OWNER), Namespace.USER))
        _checked(_libc.setns(namespace, Namespace.NETWORK))
        socket.send_fds(parent, [b"."], [make()])
    except OSError as error:
        number = error.errno or 1
    finally:
        os._exit(number)


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
