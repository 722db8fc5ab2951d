"""Looks at a node's layer server from outside."""

import socket
from pathlib import Path

import msgspec

from dsec import pidfile
from dsec.config import load_config
from dsec.fsmount.server import messages
from dsec.home import socket_address
from dsec.sidecar import Reply


def status(cluster, node="node1"):
    config = load_config(cluster.home.config).node
    settings = messages.Settings(
        cache_bytes=config.layer_cache_bytes,
        min_free_disk_bytes=config.min_free_disk_bytes,
        store_timeout_s=config.store_timeout_s,
    )
    path = messages.socket_path(cluster.home.node(node).layer_server)
    with socket.socket(socket.AF_UNIX) as connection, socket_address(path) as address:
        connection.connect(address)
        connection.sendall(msgspec.msgpack.encode(messages.GetStatus(settings=settings)))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as reply:
            kind = Reply[messages.Status]
            return msgspec.msgpack.decode(reply.read(), type=kind).answer


def counters(cluster, node="node1"):
    return status(cluster, node).counters


def server_pid(cluster, half="python"):
    """Of its "python" half or its "fast" half. None if it is not running."""
    pid = pidfile.holder(cluster.home.node("node1").layer_server_pid_file)
    if pid and half == "fast":
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
    return pid


def cached_chunks(cluster):
    return list(cluster.home.node("node1").layer_server.glob("chunks-*/*"))
