"""The link between the controller and a node: a WebSocket that the node dials.

Each frame is MessagePack. The node opens with a `Hello` and then sends lists of `Report`; the
controller sends `Orders`, the first of which starts with a `Welcome` or a `Rejected`.

Nothing is acknowledged but results. After a reconnection the `Hello` says what the node has, and
the controller sends again every `Start` and `Stop` that is missing, and a `Forget` for the rest.
"""

from msgspec import Struct

from dsec.config import Limits
from dsec.ids import AttemptId
from dsec.spec import Account, InteractiveSpec, JobSpec, Record, Stack
from dsec.states import State

PATH = "/v1/link"
VERSION = 1
# Kept output up to this size rides in the attempt's row. More goes to the store.
INLINE_OUTPUT_BYTES = 16 * 1024
# A node hands back a task that it could not start in this time.
HOLD_S = 0.5


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    pass


class Offer(Record, frozen=True, kw_only=True):
    cpu_millis: int
    memory_bytes: int
    backends: tuple[str, ...]
    features: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    # The one user whose host files this node can touch, or None if it runs as root.
    only_uid: int | None = None
    # How many times its size the limits of tasks that reserve nothing may add up to.
    cpu_overcommit: float = 1
    memory_overcommit: float = 1


class Hello(Message, frozen=True, kw_only=True):
    version: int
    release: str
    name: str
    pid: int
    # Empty until the node has been welcomed once. The attempts of another cluster are all stale.
    cluster_id: str
    # Changes when the node may have forgotten an attempt that started, as after a reboot. While
    # it stays the same, an attempt that is not in `attempts` never started.
    incarnation: str
    offer: Offer
    # For callers that came by the Unix socket, and for those that came by TCP.
    unix_url: str
    tcp_url: str = ""
    # The node follows with a `Started` or an `Ended` for each that has got that far.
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


class Heartbeat(Message, frozen=True, kw_only=True):
    load: float
    # Why the node takes no task for now, such as a full disk.
    problem: str = ""
    # Why it takes no task that reserves nothing, such as short memory. A change is sent at once.
    pressure: str = ""
    # What such tasks really use. Tasks that reserve memory can't have it.
    shared_memory_bytes: int = 0


class Started(Message, frozen=True, kw_only=True):
    attempt: AttemptId
    at: float


class Refused(Message, frozen=True, kw_only=True):
    """The attempt never started and the node has forgotten it, so its number is free again."""

    attempt: AttemptId


class Ended(Message, frozen=True, kw_only=True):
    """Its files are in the store. The node keeps the outcome until `Forget`."""

    attempt: AttemptId
    outcome: Outcome


Report = Heartbeat | Started | Refused | Ended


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


class DefineJob(Message, frozen=True, kw_only=True):
    """Comes before the job's first `Start` on each connection, and holds until `UndefineJob`."""

    job_id: int
    user: str
    project: str
    # None for a submitter with no Unix account, whose jobs can't touch the host.
    account: Account | None
    # With the cluster's defaults filled in.
    spec: JobSpec
    # None for a host job.
    stack: Stack | None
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


class Stop(Message, frozen=True, kw_only=True):
    """SIGTERM, then SIGKILL after `grace_s`. The answer is `Ended`, or `Refused` if it waited.

    A task that this ends is reported as CANCELLED; the controller knows what it was for.
    """

    attempt: AttemptId
    grace_s: float


class Signal(Message, frozen=True, kw_only=True):
    attempt: AttemptId
    number: int


class Forget(Message, frozen=True, kw_only=True):
    """The attempt's end is committed, or it is stale. Kill what is left, and report nothing."""

    attempt: AttemptId


class Recall(Message, frozen=True, kw_only=True):
    """Refuse every attempt that still waits for room."""


Order = (
    Welcome | Rejected | Pong | DefineJob | UndefineJob | Start | Stop | Signal | Forget | Recall
)


class Orders(Record, frozen=True, kw_only=True):
    # Grows with each start of the controller. A node obeys no epoch below the highest it has seen.
    epoch: int
    orders: list[Order]
