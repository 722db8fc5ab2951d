import uuid

import pytest

from libdsec import DSecClient
from tests.backends.machines import DISK_IMAGE, need_machines
from tests.support.accounts import current_account
from tests.support.clusters import public_folder
from tests.support.disks import make_disk


@pytest.fixture(params=["own cluster", "ordinary user's cluster"])
def node(request):
    """A cluster of whoever runs the tests, and then one that runs without root."""
    if request.param == "own cluster":
        return request.getfixturevalue("cluster")
    return request.getfixturevalue("rootless_cluster")


@pytest.fixture
def sealed(node):
    """Runs a script as a sealed job, and returns its task."""
    return lambda script, flags="": node.finish(f"--image host {flags}", stdin=script)


@pytest.fixture
async def on_node(node):
    """A client of that cluster."""
    async with DSecClient(node.url) as client:
        yield client


@pytest.fixture
def name():
    return f"n{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def disk_file():
    with public_folder(current_account()) as folder:
        yield make_disk(folder)


@pytest.fixture(scope="session")
def disk_image(shared_cluster, disk_file):
    need_machines(shared_cluster)
    shared_cluster.run(f"dimage disk {disk_file} {DISK_IMAGE}")
    return DISK_IMAGE
