"""A small internet in network namespaces of its own, so that the machine's is left alone."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from benchmarks.harness.packages import SYSTEM_PATH
from benchmarks.harness.timing import run
from dsec.qos.network.namespaces import inside, new_namespace

NODE, SERVER, OTHER_SERVER = "198.51.100.1", "198.51.100.2", "198.51.100.3"
NODE6, SERVER6 = "2001:db8::1", "2001:db8::2"


class Host:
    def __init__(self, namespace: int) -> None:
        self.namespace = namespace

    def entered(self) -> AbstractContextManager[None]:
        """What this thread starts meanwhile runs there."""
        return inside(self.namespace)

    def run(self, script: str) -> str:
        with self.entered():
            return run(["sh", "-ec", script], env={"PATH": SYSTEM_PATH})

    def bound(self, address: str, port: int = 0, kind: int = socket.SOCK_STREAM) -> socket.socket:
        with self.entered():
            bound = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        bound.bind((address, port))
        return bound


@contextmanager
def lab() -> Iterator[tuple[Host, Host]]:
    """A node, and the world outside, which has no route to what is behind the node. For root."""
    with ExitStack() as stack:
        own = stack.enter_context(open("/proc/thread-self/ns/net", "rb"))
        # A new namespace would inherit the machine's own setting.
        node, world = (Host(new_namespace(own.fileno(), {"ipv4/ip_forward": 0})) for _ in range(2))
        for host in (node, world):
            stack.callback(os.close, host.namespace)
        far = f"/proc/{os.getpid()}/fd/{world.namespace}"
        node.run(f"ip link add wan type veth peer name lan netns {far}")
        for host, link, addresses in (
            (world, "lan", (f"{SERVER}/24", f"{OTHER_SERVER}/24", f"{SERVER6}/64 nodad")),
            (node, "wan", (f"{NODE}/24", f"{NODE6}/64 nodad")),
        ):
            host.run("; ".join(f"ip address add dev {link} {address}" for address in addresses))
            host.run(f"ip link set lo up; ip link set {link} up")
        node.run(f"ip route add default via {SERVER}")
        yield node, world
