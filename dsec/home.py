"""Where a cluster keeps its files, and how a client finds its cluster."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

SYSTEM_HOME = Path("/var/lib/dsec")
UNIX_SCHEME = "unix://"
# The size of sockaddr_un.sun_path, less its NUL.
_MAX_SOCKET_PATH = 107


class Home:
    """A `DSEC_HOME`. Other users may reach its sockets and read nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "dsec.toml"
        self.socket = self.path / "dsec.sock"
        self.url = f"{UNIX_SCHEME}{self.socket}"
        self.pid_file = self.path / "dsecctld.pid"
        self.database = self.path / "db" / "dsec.db"
        # Exists where the database is in PostgreSQL, and says whose that must be.
        self.cluster_id = self.path / "cluster-id"
        # The owner's token, for callers that come by TCP.
        self.token = self.path / "token"
        # The certificate of the cluster's CA, for DSEC_CA.
        self.ca = self.path / "ca.pem"
        # On a host that has joined another's cluster, its node's credentials.
        self.credentials = self.path / "credentials.json"
        # Unless [store] names another place.
        self.store = self.path / "store"
        self.logs = self.path / "logs"
        self.nodes = self.path / "nodes"

    def create(self) -> None:
        for folder in (self.path, self.nodes):
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o711)
        for folder in (self.database.parent, self.logs):
            folder.mkdir(mode=0o700, exist_ok=True)

    def node(self, name: str) -> "NodeHome":
        return NodeHome(self.nodes / name)


class NodeHome:
    """One node's folder. `sandboxes` has an entry for each sandbox that is not yet gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cluster = path.parent.parent
        self.pid_file = path / "dsecslurmd.pid"
        self.socket = path / "node.sock"
        self.identity = path / "identity.json"
        # Of an enrolled node, from the controller; and the key of one that is not enrolled.
        self.briefing = path / "briefing.json"
        self.store_keys = path / "store-keys"
        self.key_pair = path / "key-pair.json"
        self.sandboxes = path / "sandboxes"
        # As deep as a sandbox's folder, which it becomes.
        self.spare = path / "ahead" / "spare"
        # Its cache of the store's layers: unpacked, or as the layer server's chunks.
        self.layers = path / "layers"
        self.layer_server = path / "layer-server"
        self.layer_server_pid_file = self.layer_server / "server.pid"
        # Templates of microVMs, and what else virtual machines share.
        self.machines = path / "machines"
        self.gateway_socket = path / "gateway.sock"
        self.gateway_pid_file = path / "gateway.pid"
        # Lists the cgroups that the node made, for as long as any of them exists.
        self.cgroups = path / "cgroups"

    def create(self) -> None:
        self.path.mkdir(exist_ok=True)
        self.path.chmod(0o711)
        for folder in (self.sandboxes, self.spare.parent):
            folder.mkdir(mode=0o700, exist_ok=True)


def own_home() -> Home:
    """The cluster that `dsec up` starts: `DSEC_HOME`, else the user's own."""
    if chosen := os.environ.get("DSEC_HOME"):
        return Home(chosen)
    if os.geteuid() == 0:
        return Home(SYSTEM_HOME)
    return Home(Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "dsec")


def default_url() -> str:
    """`DSEC_URL`, else `DSEC_HOME`, else the user's own cluster, else the system's."""
    if url := os.environ.get("DSEC_URL"):
        return url
    own, system = own_home(), Home(SYSTEM_HOME)
    if os.environ.get("DSEC_HOME") or os.path.exists(own.socket):
        return own.url
    return system.url if os.path.exists(system.socket) else own.url


def socket_address(path: str | os.PathLike[str]) -> AbstractContextManager[str]:
    """An address for a Unix socket at `path`, however long that is, valid inside the block."""
    fits = len(os.fsencode(path)) <= _MAX_SOCKET_PATH
    return nullcontext(os.fspath(path)) if fits else _through_its_folder(path)


@contextmanager
def _through_its_folder(path: str | os.PathLike[str]) -> Iterator[str]:
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
