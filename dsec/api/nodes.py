"""Seeing nodes, partitions and QoS, and draining nodes."""

from typing import Annotated, Literal

from msgspec import Meta

from dsec.api.base import Nothing, Report, Route
from dsec.spec import Record

# "off" is a pool's node that is not running, or not yet.
NodeState = Literal["idle", "mixed", "allocated", "draining", "drained", "down", "off"]


class NodeInfo(Report, frozen=True, kw_only=True):
    name: str
    state: NodeState
    reason: str
    cpu_millis: int
    used_cpu_millis: int
    memory_bytes: int
    used_memory_bytes: int
    # The limits of its tasks that reserve nothing, and the memory that those really use.
    shared_cpu_millis: int
    shared_memory_bytes: int
    shared_used_memory_bytes: int
    # Why it takes no more of those for now.
    pressure: str
    task_count: int
    load: float
    backends: list[str]
    features: list[str]
    partitions: list[str]
    gres: dict[str, int]
    used_gres: dict[str, int]
    latency_classes: str
    paused_count: int
    # Of layers, before compression: from the store since the node started, and on its disk.
    fetched_bytes: int
    cached_bytes: int
    cache_bound_bytes: int
    # What this node's sandboxes go without, each as a sentence.
    lacks: list[str]
    pid: int | None
    version: str


class PartitionInfo(Report, frozen=True, kw_only=True):
    name: str
    default: bool
    # Zero is no limit.
    max_time_s: int
    # Those that have ever joined.
    nodes: list[str]


class QosInfo(Report, frozen=True, kw_only=True):
    name: str
    default: bool
    priority: int
    preempts: list[str]
    # Between the SIGTERM and the SIGKILL of its batch tasks when they are preempted.
    grace_s: float


class SiteInfo(Report, frozen=True, kw_only=True):
    """The settings that clients act on."""

    shared_paths: list[str]


class Drain(Record, frozen=True, kw_only=True):
    nodes: tuple[str, ...]
    drain: bool
    reason: Annotated[str, Meta(max_length=1024)] = ""


class Quiesce(Record, frozen=True, kw_only=True):
    """Place nothing more until the controller restarts.

    Refused while tasks run, unless forced: then they are stopped and requeued first.
    """

    force: bool = False


class Finding(Report, frozen=True, kw_only=True):
    """One line of `dsec doctor`. `dsecslurmd --probe` prints a list of them."""

    topic: str
    verdict: Literal["ok", "limited", "missing", "invalid"]
    detail: str
    fix: str = ""


NODES = Route("GET", "/v1/nodes", Nothing, list[NodeInfo])
PARTITIONS = Route("GET", "/v1/partitions", Nothing, list[PartitionInfo])
# The highest priority first.
QOS = Route("GET", "/v1/qos", Nothing, list[QosInfo])
SITE = Route("GET", "/v1/site", Nothing, SiteInfo)
DRAIN = Route("POST", "/v1/nodes/drain", Drain, Nothing)
QUIESCE = Route("POST", "/v1/quiesce", Quiesce, Nothing)
