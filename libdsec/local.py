"""A private cluster on this machine, for the length of a `with` block."""

import logging
import os
import shutil
import tempfile
from typing import Self

from dsec.cluster.down import down
from dsec.cluster.layout import Size
from dsec.cluster.status import status
from dsec.cluster.up import up
from dsec.errors import Conflict
from dsec.home import Home
from dsec.units import parse_size
from libdsec.transport.blocking import Connection

# Not /tmp, which is often in memory: what sandboxes write there would count as their memory.
_DISK_FOLDER = "/var/tmp"


class LocalCluster:
    """Starts a cluster on entry. On exit it stops the cluster, and kills the tasks that still run.

        with LocalCluster(cpus=4, memory="8G") as cluster:
            client = DSecClient(cluster.url)

    `cpus` and `memory` (text such as "8G", or bytes) are what each node offers; by default the
    nodes split the machine. The files are in a temporary folder that is removed on exit, unless
    `home` names a folder to keep them in.
    """

    def __init__(
        self,
        nodes: int = 1,
        cpus: float | None = None,
        memory: str | int | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._node_count = nodes
        self._size = Size(cpus, parse_size(memory) if isinstance(memory, str) else memory)
        self._kept_home = None if home is None else Home(home)
        self._running: Home | None = None

    @property
    def url(self) -> str:
        """For `DSecClient`, or for `DSEC_URL` in the environment of a command."""
        if self._running is None:
            raise Conflict("this cluster is not running; use it in a `with` block")
        return self._running.url

    def __enter__(self) -> Self:
        if self._running is not None:
            raise Conflict("this cluster is running already")
        home = self._kept_home or Home(tempfile.mkdtemp(prefix="dsec-", dir=_temporary_root()))
        if status(home).anything_runs:
            # Leaving the block would kill tasks that it never started.
            raise Conflict(f"a cluster runs in {home.path} already; connect to {home.url}")
        try:
            with Connection(home.url, token="", retry_s=0) as connection:
                started = up(home, connection.call, self._node_count, self._size)
        except BaseException:
            self._remove(home)
            raise
        self._running = home
        for lack in dict.fromkeys(lack for node in started.nodes for lack in node.lacks):
            logging.getLogger("libdsec").warning("%s", lack)
        return self

    def __exit__(self, *_: object) -> None:
        home, self._running = self._running, None
        if home is not None:
            with Connection(home.url, token="", retry_s=0) as connection:
                down(home, connection.call, force=True)
            self._remove(home)

    def _remove(self, home: Home) -> None:
        if home is not self._kept_home:
            shutil.rmtree(home.path)


def _temporary_root() -> str | None:
    folders = (os.environ.get("TMPDIR"), _DISK_FOLDER)
    return next((folder for folder in folders if folder and os.access(folder, os.W_OK)), None)
