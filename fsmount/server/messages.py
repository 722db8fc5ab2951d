"""What a node asks its layer server, one question on each connection.

A server outlives its daemon, so a new field needs a default.
"""

from pathlib import Path

from msgspec import Struct

from dsec.config import StoreConfig
from dsec.store.chunks import Chunk

# The file in the probe's image. Its content is always answered short.
PROBE_FILE = "short"
# A guest maps its memory in pieces of this size.
_DEVICE_UNIT_BYTES = 2 << 20


class StoreAccess(Struct, frozen=True):
    """How the daemon reaches the store. It may hold keys, so it is never logged."""

    config: StoreConfig
    aws_variables: dict[str, str]


class Settings(Struct, frozen=True, kw_only=True):
    cache_bytes: int
    min_free_disk_bytes: int
    store_timeout_s: float
    # None keeps the store that the server has.
    store: StoreAccess | None = None


class Counters(Struct, frozen=True, kw_only=True):
    """Chunks count before compression."""

    # From the store, since the layer server or the daemon that fetches was started.
    fetched_bytes: int = 0
    cached_bytes: int = 0
    cache_bound_bytes: int = 0


class Failure(Struct, frozen=True):
    # On the monotonic clock.
    at: float
    reason: str


class GetStatus(Struct, frozen=True, kw_only=True, tag=True):
    settings: Settings
    # The agents of sandboxes that are being stopped, whose reads should wait no longer.
    leaving: tuple[int, ...] = ()
    known_warmth: int = -1


class Status(Struct, frozen=True, kw_only=True):
    # Names this run of the server. Mounts of another are dead.
    generation: str
    pid: int
    probe_path: str
    # It is also the size of the pid file, from before the read that it counts is failed.
    failure_count: int
    # By the pid of the reader's agent, or by the layer if the kernel did not say who read.
    failed_agents: dict[int, Failure]
    failed_layers: dict[str, Failure]
    counters: Counters
    # It changes with `warm_layers`, which is None if the asker knows them.
    warmth: int
    warm_layers: frozenset[str] | None


class Show(Struct, frozen=True, tag=True):
    """Fetch the layer's metadata, and begin to prefetch what its last start read."""

    layer: str
    for_loop_device: bool


class Device(Struct, frozen=True):
    path: str
    size_bytes: int


class Shown(Struct, frozen=True, kw_only=True):
    generation: str
    # Of its image. It is valid for a minute, and for as long as it is open.
    path: str
    metadata: tuple[Chunk, ...]
    chunks_folder: str
    # The same image, for a virtual machine: it can be mapped, and ends in zeros.
    device: Device | None = None


class ShowHost(Struct, frozen=True, tag=True):
    """`Device`, for the image `host` as the file at `index_path` lays it out."""

    index_path: str


class GetWait(Struct, frozen=True, tag=True):
    """For how many seconds between these two times a read of any of the layers was waiting."""

    layers: tuple[str, ...]
    start: float
    end: float


Question = GetStatus | Show | ShowHost | GetWait


def device_bytes(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _DEVICE_UNIT_BYTES


def socket_path(folder: Path) -> Path:
    return folder / "server.sock"
