"""The builder's process, held up by a registry that sends no layer."""

import signal
import threading
from pathlib import Path

import pytest

from tests.support.leftovers import is_alive
from tests.support.oci import Blobs, mock_registry, tar
from tests.support.waiting import wait_until


@pytest.fixture
def stalled():
    """A registry. Its `reference` names an image whose layer comes once `release` is set."""
    blobs = Blobs()
    (layer,) = blobs.layers_of(blobs.image(tar("file")))
    with mock_registry(blobs) as server:
        server.release, server.asked = threading.Event(), threading.Event()
        server.reference = f"{server.address}/slow"

        def hold(request):
            if layer in request.path:
                server.asked.set()
                server.release.wait()

        server.intercept = hold
        yield server
        server.release.set()


def builders(cluster):
    lists = Path(f"/proc/{cluster.pid('node1')}/task").glob("*/children")
    children = [int(pid) for path in lists for pid in path.read_text().split()]
    return [pid for pid in children if b"builder" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def test_a_builder_ends_with_its_daemon_and_the_next_one_builds_again(new_cluster, stalled):
    cluster = new_cluster()
    importing = cluster.start(f"dimage import docker://{stalled.reference} slow")
    wait_until(stalled.asked.is_set)
    (builder,) = builders(cluster)
    cluster.kill("node1", signal.SIGKILL)
    wait_until(lambda: not is_alive(builder))
    stalled.release.set()
    cluster.up()
    assert importing.wait() == 0


def test_a_build_past_its_time_is_killed_and_says_so(new_cluster, stalled):
    cluster = new_cluster(config="node.build_timeout_s = 1")
    complaint = cluster.refused(f"dimage import docker://{stalled.reference} slow")
    assert "node.build_timeout_s" in complaint
    assert builders(cluster) == []
