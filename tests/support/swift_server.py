"""Swift's four servers in one process, in the current folder. It takes the system's Python.

Usage: swift_server.py PORT ACCOUNT/BUCKET
"""

import sys
from pathlib import Path

import eventlet.wsgi
from paste.deploy import loadapp
from swift.account.server import AccountController
from swift.common import utils
from swift.common.http_protocol import SwiftHttpProtocol
from swift.common.ring import RingBuilder
from swift.common.swob import Request
from swift.container.server import ContainerController
from swift.obj.server import ObjectController
from swift.proxy.server import Application

_HOST, _DEVICE = "127.0.0.1", "data"
_KINDS = {
    "account": AccountController,
    "container": ContainerController,
    "object": ObjectController,
}


class Cache(dict):
    """Swift insists on memcached, which is only there for several processes to share."""

    def __bool__(self):
        return True

    def set(self, key, value, **_):
        self[key] = value

    def delete(self, key, **_):
        self.pop(key, None)


def serve(listener, app, environ=None):
    eventlet.wsgi.server(listener, app, environ=environ, protocol=SwiftHttpProtocol)


def write_ring(kind, port):
    ring = RingBuilder(part_power=1, replicas=1, min_part_hours=0)
    ring.add_dev(
        {"region": 0, "zone": 0, "weight": 1, "ip": _HOST, "port": port, "device": _DEVICE}
    )
    ring.rebalance()
    ring.get_ring().save(f"{kind}.ring.gz")


def main(port, bucket):
    here = str(Path.cwd())
    Path(_DEVICE).mkdir()
    Path("swift.conf").write_text("[swift-hash]\nswift_hash_path_suffix = dsec\n")
    utils.set_swift_dir(here)
    utils.eventlet_monkey_patch()
    settings = {"swift_dir": here, "devices": here, "mount_check": "false", "log_level": "CRITICAL"}
    for kind, controller in _KINDS.items():
        listener = eventlet.listen((_HOST, 0))
        write_ring(kind, listener.getsockname()[1])
        eventlet.spawn(serve, listener, controller(settings))
    unguarded = Application(settings | {"account_autocreate": "true"})
    assert Request.blank(f"/v1/{bucket}", method="PUT").get_response(unguarded).is_success
    proxy = loadapp(f"config:{here}/proxy.conf", global_conf=settings)
    serve(eventlet.listen((_HOST, port)), proxy, {"swift.cache": Cache()})


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
