"""The link between the controller and a node: a WebSocket that the node dials.

Each frame is MessagePack. The node opens with a `Hello` and then sends lists of `Report`; the
controller sends `Orders`, the first of which starts with a `Welcome` or a `Rejected`.

Nothing is acknowledged but results. After a reconnection the `Hello` says what the node has, and
the controller sends again every `Start` and `Stop` that is missing, and a `Forget` for the rest.
It also repeats each `Build` and `Snapshot` that has no answer yet, so an answer may be lost.
"""

import zlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

from dsec.api import ErrorReply, SnapshotInfo
from dsec.config import Limits
from dsec.ids import AttemptId
from dsec.spec import (
    NO_DENIALS,
    NO_RULES,
    Account,
    Denials,
    InteractiveSpec,
    JobSpec,
    Name,
    Recipients,
    Record,
    Rules,
    Stack,
)
from dsec.stacks import Credentials, Digest, Packed, Packing, Work
from dsec.states import State
from dsec.units import MIB

PATH = "/v1/link"
VERSION = 1
# Kept output up to this size rides in the attempt's row. More goes to the store.
INLINE_OUTPUT_BYTES = 16 * 1024
# A node hands back a task that it could not start in this time.
HOLD_S = 1
# How many of its layers a node tells of.
MAX_WARM_LAYERS = 4096
# A larger frame ends the link. It has room for the largest result that `[limits]` can allow.
MAX_NODE_FRAME_BYTES = 128 * MIB
# The year 3000. What lies beyond is no time that a listing could show.
MAX_TIME = 32_503_680_000

# The scheduler and every listing compute with these, so one node's nonsense would stop them all.
_Amount = Annotated[int, Meta(ge=1, le=2**62)]
_Overcommit = Annotated[float, Meta(ge=1, le=10**6)]
_Seconds = Annotated[float, Meta(ge=-MAX_TIME, le=MAX_TIME)]


def mark_of(layer: str) -> int:
    """Stands for a layer in placement, where a rare mix-up does no harm. It is never zero."""
    return zlib.crc32(layer.encode()) or 1


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    pass


class Offer(Record, frozen=True, kw_only=True):
    cpu_millis: _Amount
    memory_bytes: _Amount
    backends: tuple[str, ...]
    features: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    # How many it has of each generic resource, by NAME or NAME:TYPE.
    gres: dict[str, int] = {}
    # What keeps best-effort tasks from latency-sensitive ones, in a few words for `dinfo`.
    latency_classes: str = ""
    # The one user whose host files this node can touch, or None if it runs as root.
    only_uid: int | None = None
    # False if it has none of them, as in a worker VM.
    has_host_files: bool = True
    # How many times its size the limits of tasks that reserve nothing may add up to.
    cpu_overcommit: _Overcommit = 1
    memory_overcommit: _Overcommit = 1


class Hello(Message, frozen=True, kw_only=True):
    version: int
    release: str
    name: str
    pid: int
    # Empty until the node has been welcomed once. The attempts of another cluster are all stale.
    cluster_id: str
    # Changes when the node may have forgotten an attempt that started, as after a reboot. While
    # it stays the same, an attempt that is not in `attempts` never started.
    incarnation: Annotated[str, Meta(max_length=64)]
    offer: Offer
    # For callers that came by the Unix socket, and for those that came by TCP. With TLS, that
    # ends in # and the fingerprint of the node's certificate.
    unix_url: str
    tcp_url: str = ""
    # The node follows with a `Started` or an `Ended` for each that has got that far, and a `Rest`
    # for each that is paused. Any other that has started runs. Then comes its first heartbeat.
    attempts: tuple[AttemptId, ...] = ()


class KeptOutput(Record, frozen=True, kw_only=True):
    """The head and tail of a stream, joined. Between them `total_bytes - kept_bytes` are lost."""

    total_bytes: int = 0
    kept_bytes: int = 0
    head_bytes: int = 0
    # Where this is shorter than `kept_bytes`, the data is in the store.
    inline: bytes = b""


class Outcome(Record, frozen=True, kw_only=True):
    state: State
    reason: str = ""
    exit_code: int | None = None
    # JSON that the node has checked.
    result: bytes | None = None
    started_at: float | None = None
    ended_at: float
    cpu_seconds: float | None = None
    max_memory_bytes: int | None = None
    stdout: KeptOutput = KeptOutput()
    stderr: KeptOutput = KeptOutput()
    collected_files: int = 0
    denials: Denials = NO_DENIALS
    # Of a COMPLETED task with `Start.snapshot`. One that can't be packed is not COMPLETED.
    snapshot: Packed | None = None
    # When it ended as NODE_FAIL, which then does not count against `max_requeues`.
    store_was_away: bool = False


class Heartbeat(Message, frozen=True, kw_only=True):
    load: Annotated[float, Meta(ge=0, le=10**9)]
    # Why the node takes no task for now, such as a full disk.
    problem: str = ""
    # Why it takes no task that reserves nothing, such as short memory. A change is sent at once.
    pressure: str = ""
    # What such tasks really use. Tasks that reserve memory can't have it.
    shared_memory_bytes: int = 0
    # Of layers, as in `api.NodeInfo`.
    fetched_bytes: int = 0
    cached_bytes: int = 0
    cache_bound_bytes: int = 0
    # Why the store is away, if it is. The node still takes tasks.
    store_outage: str = ""
    # The `mark_of` each layer that it holds. None if they are as last told on this connection.
    warm_layers: tuple[int, ...] | None = None


class Started(Message, frozen=True, kw_only=True):
    attempt: AttemptId
    at: float


# Why a sandbox is paused: its own idleness, a user's order, or the scheduler's.
PauseCause = Literal["idle", "user", "preempted"]


class Rest(Message, frozen=True, kw_only=True):
    """Sent at each change, and in answer to every `Pause` and `Resume`.

    A paused attempt holds no CPUs. One that reserves them and is to run again is "waking" until
    they are free; it goes before all that waits to start. Any other wakes at once.
    """

    attempt: AttemptId
    state: Literal["paused", "waking", "running"]
    # None while it runs.
    cause: PauseCause | None = None
    # How long it has been paused in all, before the pause that it is in.
    paused_s: _Seconds = 0
    # When that pause began, in seconds since the epoch.
    since: _Seconds = 0
    # Why a `Pause` was not carried out.
    error: str = ""


class Refused(Message, frozen=True, kw_only=True):
    """The attempt never started and the node has forgotten it, so its number is free again."""

    attempt: AttemptId


class Ended(Message, frozen=True, kw_only=True):
    """Its files are in the store. The node keeps the outcome until `Forget`."""

    attempt: AttemptId
    outcome: Outcome


class BuildProgress(Message, frozen=True, kw_only=True):
    """At most a few each second."""

    build_id: int
    done_bytes: int
    # Zero while it is unknown.
    total_bytes: int = 0


class Built(Message, frozen=True, kw_only=True):
    """Answers `Build` with one of `stack`, `file` and `error`. The result is in the store."""

    build_id: int
    # From a source. The controller sets its `image`, and a folder's `workdir`.
    stack: Stack | None = None
    # From a `Diff` or an `Export`: its digest, under which it is kept as an upload.
    file: Digest | None = None
    error: str = ""
    # The work itself is at fault, as with a bad archive or a refused password. Otherwise the
    # platform is, as with a killed builder or a registry that is down, and it is ordered again.
    lasting: bool = False
    # As in `api.BuildInfo`.
    warning: str = ""


class Snapshotted(Message, frozen=True, kw_only=True):
    """Answers `Snapshot`. The error reaches the caller: `SandboxEnded` if the attempt is gone."""

    snapshot_id: str
    packed: Packed | None = None
    # As they are now, for its forks.
    rules: Rules = NO_RULES
    error: ErrorReply | None = None


class AskSnapshot(Message, frozen=True, kw_only=True):
    """A sandbox asks for its own snapshot. A `Snapshot` follows, unless that is refused.

    The node sends it again after a reconnection, until it has the `SnapshotAnswer`. It acts once.
    """

    # Random, and at most 64 characters.
    request_id: str
    attempt: AttemptId
    name: Name
    packing: Packing = Packing()


Report = (
    Heartbeat | Started | Rest | Refused | Ended | BuildProgress | Built | Snapshotted | AskSnapshot
)


class Welcome(Message, frozen=True, kw_only=True):
    cluster_id: str
    # Signs the tickets for this node's sandboxes. It outlasts restarts of the controller.
    ticket_key: bytes
    heartbeat_s: float
    # With no word from the controller for this long, the node starts nothing and dials again.
    lease_s: float


class Rejected(Message, frozen=True, kw_only=True):
    reason: str


class Pong(Message, frozen=True, kw_only=True):
    """Answers a heartbeat, and so renews the lease."""


class Revoked(Message, frozen=True, kw_only=True):
    """Refuse the tickets that these tokens got. It replaces the list before."""

    token_ids: frozenset[str]


class DefineJob(Message, frozen=True, kw_only=True):
    """Comes before the job's first `Start` on each connection, and holds until `UndefineJob`."""

    job_id: int
    user: str
    project: str
    # None for a submitter with no Unix account, whose jobs can't touch the host.
    account: Account | None
    # With the cluster's defaults filled in.
    spec: JobSpec
    limits: Limits


class UndefineJob(Message, frozen=True, kw_only=True):
    job_id: int


class Start(Message, frozen=True, kw_only=True):
    """Run this attempt, after those sent before it. One that the node has is left as it is."""

    attempt: AttemptId
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    # The manifest row, as one JSON object.
    row: bytes | None = None
    # For an interactive task, with the cluster's defaults filled in.
    interactive: InteractiveSpec | None = None
    # Image, workspace and toolkits in one, or None for a host job. Its `workdir` is the
    # workspace's, else the image's; a `workdir` in the job's or the task's spec comes first.
    stack: Stack | None = None
    # If the task completes, pack it with the default `Packing`, into `Outcome.snapshot`.
    snapshot: bool = False
    # The sandbox may cause an `AskSnapshot`.
    allow_snapshot: bool = False
    # This attempt's own, which replace the job's: a worker task's token and the cluster's URL.
    variables: dict[str, str] = {}


class Stop(Message, frozen=True, kw_only=True):
    """SIGTERM, then SIGKILL after `grace_s`. The answer is `Ended`, or `Refused` if it waited.

    A task that this ends is reported as CANCELLED; the controller knows what it was for.
    """

    attempt: AttemptId
    grace_s: float


class Pause(Message, frozen=True, kw_only=True):
    """Freeze a started attempt, reclaim its memory, and stop the clocks of its time limits.

    A call wakes it, unless it is preempted: then calls wait for the scheduler's `Resume`. The
    node keeps the cause through its own restart. "preempted" replaces any other, and is replaced
    by none.
    """

    attempt: AttemptId
    cause: PauseCause


class Resume(Message, frozen=True, kw_only=True):
    """Ends a pause, whatever its cause. The controller sends none for a user if it is preempted."""

    attempt: AttemptId


class Signal(Message, frozen=True, kw_only=True):
    attempt: AttemptId
    number: int
    recipients: Recipients = "all"


class Forget(Message, frozen=True, kw_only=True):
    """The attempt's end is committed, or it is stale. Kill what is left, and report nothing."""

    attempt: AttemptId


class Recall(Message, frozen=True, kw_only=True):
    """Refuse every attempt that still waits for room."""


class Build(Message, frozen=True, kw_only=True):
    """Do this work now, and answer with `Built`. The controller bounds how many run at once.

    One whose id is under way is left as it is; one that has ended runs again. When a node is
    lost its builds move to another, and its answers to them are ignored.
    """

    build_id: int
    work: Work
    # For the registry of a `FromRegistry`. Never on disk, in a log, or on a command line.
    credentials: Credentials | None = None


class Snapshot(Message, frozen=True, kw_only=True):
    """Pack a running, sealed attempt, which runs on, and answer with `Snapshotted`.

    One whose id is under way is left as it is; one that has ended is taken again.
    """

    snapshot_id: str
    attempt: AttemptId
    packing: Packing = Packing()


class SnapshotAnswer(Message, frozen=True, kw_only=True):
    """Answers `AskSnapshot`, once the name is committed. It may come twice."""

    request_id: str
    snapshot: SnapshotInfo | None = None
    error: ErrorReply | None = None


Order = (
    Welcome
    | Rejected
    | Pong
    | Revoked
    | DefineJob
    | UndefineJob
    | Start
    | Stop
    | Pause
    | Resume
    | Signal
    | Forget
    | Recall
    | Build
    | Snapshot
    | SnapshotAnswer
)


class Orders(Record, frozen=True, kw_only=True):
    # Grows with each start of the controller. A node obeys no epoch below the highest it has seen.
    epoch: int
    orders: list[Order]
