"""The HTTP/JSON API under /v1: each route, with what it takes and what it gives.

Daemons and clients both work from these declarations. A GET carries its request in the query
string and a POST as JSON; a `{field}` in the path is taken from the request. Every POST carries
an `Idempotency-Key` header, and acts once however often it is sent. A PUT has its request in the
path, and raw bytes as its body, with a `Content-Length`; sending it again does no harm.
"""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from dsec.spec import InteractiveSpec, JobSpec, Name, Record, Row
from dsec.stacks import Credentials, Digest, Dropped, FromArchive, FromFolder, Kind, Packing
from dsec.states import State

IDEMPOTENCY_HEADER = "Idempotency-Key"
# The longest that a daemon holds a request open while it waits for something to happen.
MAX_WAIT_S = 30
# The most sandboxes that one `Creation` may ask for.
MAX_CREATION_SANDBOXES = 100_000
# How long an upload that is not used yet, a snapshot with no name, or a build's file is kept.
UNNAMED_KEPT_S = 3600

Request = TypeVar("Request", bound=Struct)
Reply = TypeVar("Reply")

Id = Annotated[int, Meta(ge=0, lt=2**62)]
Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT_S)]
Stream = Literal["stdout", "stderr"]


class Route(Generic[Request, Reply]):
    """A reply of `bytes` is sent as it is, not as JSON."""

    def __init__(
        self,
        method: Literal["GET", "POST", "PUT"],
        path: str,
        request: type[Request],
        reply: type[Reply],
    ) -> None:
        self.method = method
        self.path = path
        self.request = request
        self.reply = reply


class Report(Struct, frozen=True, kw_only=True):
    """The base of replies that users see as JSON, with every field present."""


class Nothing(Record, frozen=True, kw_only=True):
    pass


class ErrorReply(Report, frozen=True, kw_only=True):
    code: str
    message: str


class Health(Report, frozen=True, kw_only=True):
    version: str


class Submission(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    spec: JobSpec
    # One for each index of the array, in order.
    rows: list[Row] = []
    test_only: bool = False
    # By registry, as `dsec.registry` names it. Send only those that the images may need. They
    # are held in memory until the imports end, and are never stored.
    credentials: dict[Name, Credentials] = {}


class Submitted(Report, frozen=True, kw_only=True):
    # None after `test_only`.
    job_id: int | None
    task_count: int


class TaskFilter(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Tasks that match every field that is set, among those that the caller may see."""

    ids: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    states: tuple[State, ...] = ()
    # Each is KEY=VALUE, and all must match.
    labels: tuple[str, ...] = ()


class QueueEntry(Report, frozen=True, kw_only=True):
    """A placed task, or all the tasks of a job that wait for one reason."""

    job_id: int
    # The text form of an `IndexSet`, or None where the job has no array.
    indices: str | None
    task_count: int
    throttle: int
    name: str
    user: str
    state: State
    reason: str
    node: str | None
    attempts: int
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    nice: int
    comment: str
    submitted_at: datetime
    started_at: datetime | None


class TaskInfo(Report, frozen=True, kw_only=True):
    """A task, with the outcome of its last attempt."""

    id: str
    job_id: int
    index: int | None
    name: str
    user: str
    state: State
    reason: str = ""
    node: str | None = None
    # 128 plus the number of the signal, if one ended the script.
    exit_code: int | None = None
    attempts: int = 0
    result: Any = None
    submitted_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    cpu_seconds: float | None = None
    max_memory_bytes: int | None = None
    collected_files: int = 0
    # The manifest columns that were asked for.
    columns: dict[str, Any] = {}


class TaskQuery(TaskFilter, frozen=True, kw_only=True):
    """Tasks that were unfinished at some time between `since` and `until`, in order of id."""

    since: datetime | None = None
    until: datetime | None = None
    columns: tuple[str, ...] = ()
    cursor: str = ""


class TaskPage(Report, frozen=True, kw_only=True):
    tasks: list[TaskInfo]
    # Pass it back for the next page. Empty on the last one.
    cursor: str


class JobRef(Record, frozen=True, kw_only=True):
    job_id: Id


class JobInfo(Report, frozen=True, kw_only=True):
    job_id: int
    user: str
    project: str
    # Without its environment, which may hold secrets.
    spec: JobSpec
    manifest_columns: list[str]
    task_count: int
    states: dict[State, int]
    submitted_at: datetime
    ended_at: datetime | None


class ProgressQuery(JobRef, frozen=True, kw_only=True):
    """Answered once the job has ended, or after `wait_s`."""

    wait_s: Wait = 0


class Progress(Report, frozen=True, kw_only=True):
    task_count: int
    states: dict[State, int]
    done: bool
    # The highest exit code among the tasks that have ended.
    exit_code: int


class ResultsQuery(JobRef, frozen=True, kw_only=True):
    """Tasks in the order that they ended. Waits up to `wait_s` while there is none."""

    after: Id = 0
    columns: tuple[str, ...] = ()
    wait_s: Wait = 0


class ResultsPage(Report, frozen=True, kw_only=True):
    tasks: list[TaskInfo]
    after: int
    # The job has ended, and this page is its last.
    done: bool


class TaskRef(JobRef, frozen=True, kw_only=True):
    """A job without an array has the one task 0."""

    index: Id


class AttemptInfo(Report, frozen=True, kw_only=True):
    number: int
    node: str
    state: State
    reason: str
    exit_code: int | None
    started_at: datetime | None
    ended_at: datetime | None


class TaskDetail(Report, frozen=True, kw_only=True):
    task: TaskInfo
    attempts: list[AttemptInfo]


class Steering(TaskFilter, frozen=True, kw_only=True):
    """An action on the tasks that match. A filter with no field set is refused."""

    # "stop" takes only interactive tasks: one that runs ends COMPLETED, one that waits CANCELLED.
    action: Literal["cancel", "stop", "signal", "hold", "release", "requeue", "retry"]
    signal: Annotated[int, Meta(ge=1, le=64)] | None = None


class Steered(Report, frozen=True, kw_only=True):
    task_count: int


class OutputQuery(TaskRef, frozen=True, kw_only=True):
    stream: Stream = "stdout"
    # Counts every byte that the task wrote, kept or not.
    offset: Id = 0
    # Zero is the latest.
    attempt: Id = 0
    wait_s: Wait = 0


class Ticket(Report, frozen=True, kw_only=True):
    """Where a live sandbox is, and a token that opens it there until `expires_at`."""

    url: str
    token: str
    expires_at: datetime


class OutputChunk(Report, frozen=True, kw_only=True):
    """Kept output from `offset` on. That is past the offset asked for if bytes were dropped."""

    # Zero while the task has not started.
    attempt: int
    offset: int
    data: bytes
    # The attempt's stream ends with this chunk.
    end: bool
    # While the attempt runs, the controller has no output: ask its node, on `LIVE_OUTPUT`.
    ticket: Ticket | None = None


class LiveOutputQuery(Record, frozen=True, kw_only=True):
    """The ticket names the sandbox. Once that is gone the answer is `NotFound`."""

    stream: Stream = "stdout"
    offset: Id = 0
    wait_s: Wait = 0


class WantedSandbox(Record, frozen=True, kw_only=True):
    # Its place in `Creation.specs`.
    spec: Id = 0
    # The caller's sandbox with this key is returned instead, whatever its spec, unless that one
    # ended without ever starting.
    key: Name = ""


class Creation(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Interactive tasks, queued as one job. It is an array unless a lone task is new."""

    specs: list[InteractiveSpec]
    sandboxes: list[WantedSandbox]
    # If set, one that is refused fails the request and the job is always an array. If not, each
    # stands or falls alone, so that a client can merge unrelated calls.
    together: bool = False
    # As in `Submission`.
    credentials: dict[Name, Credentials] = {}


class Created(Record, frozen=True, kw_only=True):
    """One for each that was wanted, in order: a task's id, or why there is none."""

    id: str = ""
    # Its key found it, so whoever gives up waiting should leave it alone.
    existed: bool = False
    error: ErrorReply | None = None


class SandboxInfo(Record, frozen=True, kw_only=True):
    id: str
    job_id: int
    # Zero where the job has no array.
    index: int
    name: str
    labels: dict[str, str]
    state: State
    reason: str = ""
    # It got as far as RUNNING, whatever its state is now.
    started: bool = False
    # While it is RUNNING.
    ticket: Ticket | None = None


class SandboxQuery(TaskFilter, frozen=True, kw_only=True):
    """With `ids`, those tasks, batch or ended ones too. Without, unfinished interactive tasks."""

    cursor: str = ""


class SandboxPage(Record, frozen=True, kw_only=True):
    sandboxes: list[SandboxInfo]
    # Pass it back for the next page. Empty on the last one.
    cursor: str = ""


class Readiness(Record, frozen=True, kw_only=True):
    """Asks which of these tasks are RUNNING or have ended. Waits up to `wait_s` while none is.

    The answer may hold only some of them; ask again for the rest. It changes nothing.
    """

    ids: tuple[str, ...]
    wait_s: Wait = 0


class NodeInfo(Report, frozen=True, kw_only=True):
    name: str
    state: Literal["idle", "mixed", "allocated", "draining", "drained", "down"]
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
    # What this node's sandboxes go without, each as a sentence.
    lacks: list[str]
    pid: int | None
    version: str


class Drain(Record, frozen=True, kw_only=True):
    nodes: tuple[str, ...]
    drain: bool
    reason: Annotated[str, Meta(max_length=1024)] = ""


class Quiesce(Record, frozen=True, kw_only=True):
    """Place nothing more until the controller restarts.

    Refused while tasks run, unless forced: then they are stopped and requeued first.
    """

    force: bool = False


class TokenGrant(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Makes a token valid. The caller draws it at random, and sends only its hash."""

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$", max_length=64)]
    # By default the caller. Only an admin may name another.
    user: Name = ""
    comment: Name = ""


class TokenInfo(Report, frozen=True, kw_only=True):
    id: str
    user: str
    # None for a user with no Unix account, whose jobs can't touch the host's files.
    uid: int | None
    admin: bool
    comment: str
    created_at: datetime


class TokenFilter(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Tokens that match every field that is set, among the caller's own, or all for an admin."""

    ids: tuple[str, ...] = ()
    users: tuple[str, ...] = ()


class Finding(Report, frozen=True, kw_only=True):
    """One line of `dsec doctor`. `dsecslurmd --probe` prints a list of them."""

    topic: str
    verdict: Literal["ok", "limited", "missing", "invalid"]
    detail: str
    fix: str = ""


class UploadRef(Record, frozen=True, kw_only=True):
    digest: Digest


class UploadInfo(Report, frozen=True, kw_only=True):
    # The caller has sent it, and it is kept for `UNNAMED_KEPT_S` or until it is used.
    present: bool
    limit_bytes: int


class Import(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Builds a stack, and then gives it the name, whether or not the caller still waits."""

    # NAME or NAME:TAG. One that exists is moved.
    name: Name
    # Text is a registry's reference, without docker://. The registry is always asked for its tag.
    source: Name | FromArchive | FromFolder
    # As in `Submission`.
    credentials: dict[Name, Credentials] = {}


class BuildRef(Record, frozen=True, kw_only=True):
    build_id: Id


class BuildQuery(BuildRef, frozen=True, kw_only=True):
    """Answered once the build has ended, or after `wait_s`. A progress bar waits briefly."""

    wait_s: Wait = 0


class BuildInfo(Report, frozen=True, kw_only=True):
    build_id: int
    # After "done", the import's name is there, or `BUILT_FILE` has the file.
    state: Literal["waiting", "running", "done", "failed"]
    done_bytes: int = 0
    # Zero while it is unknown.
    total_bytes: int = 0
    # Why it failed.
    error: str = ""
    # What an import could not keep as it was, one thing to a line.
    warning: str = ""


class ImageQuery(Record, frozen=True, kw_only=True):
    """The caller's names and those that an admin shares, in order of name."""

    # Only snapshots, or none of them. None is both.
    snapshots: bool | None = None
    cursor: str = ""


class ImageInfo(Report, frozen=True, kw_only=True):
    """A name, and the image, workspace or toolkit that it stands for."""

    # Without its tag, where that is `latest`.
    name: str
    # A packed folder is a toolkit if it lies at /, else a workspace. It works as either.
    kind: Kind
    user: str
    # An admin named it, so everyone can use it. Never so for a snapshot.
    shared: bool
    # The id of the task that this is a snapshot of, or None.
    task: str | None
    # A registry's reference, "archive", "folder" or "snapshot".
    source: str
    # Equal for equal stacks.
    digest: str
    layer_count: int
    # Of its layers, as a node holds them.
    size_bytes: int
    created_at: datetime


class ImagePage(Report, frozen=True, kw_only=True):
    images: list[ImageInfo]
    # Pass it back for the next page. Empty on the last one.
    cursor: str


class ImageRef(Record, frozen=True, kw_only=True):
    # A name, or a snapshot's reference.
    name: Name


class LayerInfo(Report, frozen=True, kw_only=True):
    digest: str
    size_bytes: int


class ImageDetail(ImageInfo, frozen=True, kw_only=True):
    # From the bottom up.
    layers: list[LayerInfo]
    # In the store: compressed, and equal content once.
    stored_bytes: int
    # The part of that which the caller's other names, or shared ones, use too.
    shared_bytes: int
    on_host: bool
    env: dict[str, str]
    workdir: str
    # The image's USER. `user` is the name's owner.
    run_as: str
    dropped: Dropped


class Removal(Record, frozen=True, kw_only=True):
    """Removes the caller's names: all of them or, if one is unknown, none. Jobs keep theirs."""

    names: tuple[Name, ...]
    # Refuse a name that is not a snapshot's.
    only_snapshots: bool = False


class Freed(Report, frozen=True, kw_only=True):
    layers: int
    uploads: int
    freed_bytes: int


class SnapshotRequest(TaskRef, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Packs a running, sealed task. The reply takes as long as that does, so set no deadline."""

    # NAME or NAME:TAG. One that exists is moved. With none, it is kept for `UNNAMED_KEPT_S`.
    name: Name = ""
    packing: Packing = Packing()


class SnapshotInfo(Report, frozen=True, kw_only=True):
    # Works as an image, or as its `kind`. Where no name was given, it is a reference.
    name: str
    kind: Kind
    # Of the layer with the changes.
    size_bytes: int
    dropped: Dropped
    # Where no name was given: the task's own settings on this snapshot. To fork, create it.
    spec: InteractiveSpec | None = None


class Comparison(ImageRef, frozen=True, kw_only=True):
    """Starts a build whose file is a JSON list of `stacks.Change`."""

    # The name to compare with. With none, the changes are those of the last layer.
    base: Name = ""


HEALTH = Route("GET", "/v1/health", Nothing, Health)
SUBMIT = Route("POST", "/v1/jobs", Submission, Submitted)
JOB = Route("GET", "/v1/jobs/{job_id}", JobRef, JobInfo)
PROGRESS = Route("GET", "/v1/jobs/{job_id}/progress", ProgressQuery, Progress)
RESULTS = Route("GET", "/v1/jobs/{job_id}/results", ResultsQuery, ResultsPage)
TASK = Route("GET", "/v1/jobs/{job_id}/tasks/{index}", TaskRef, TaskDetail)
OUTPUT = Route("GET", "/v1/jobs/{job_id}/tasks/{index}/output", OutputQuery, OutputChunk)
# A tar archive of regular files, named from the task's folder, or from / without the slash.
COLLECTED = Route("GET", "/v1/jobs/{job_id}/tasks/{index}/collected", TaskRef, bytes)
QUEUE = Route("GET", "/v1/queue", TaskFilter, list[QueueEntry])
TASKS = Route("GET", "/v1/tasks", TaskQuery, TaskPage)
STEER = Route("POST", "/v1/tasks/steer", Steering, Steered)
CREATE = Route("POST", "/v1/sandboxes", Creation, list[Created])
SANDBOXES = Route("GET", "/v1/sandboxes", SandboxQuery, SandboxPage)
READY = Route("POST", "/v1/sandboxes/ready", Readiness, list[SandboxInfo])
TOKENS = Route("GET", "/v1/tokens", TokenFilter, list[TokenInfo])
ISSUE_TOKEN = Route("POST", "/v1/tokens", TokenGrant, TokenInfo)
# A filter with no field set is refused. Tickets that were handed out last until they expire.
REVOKE_TOKENS = Route("POST", "/v1/tokens/revoke", TokenFilter, list[TokenInfo])
NODES = Route("GET", "/v1/nodes", Nothing, list[NodeInfo])
DRAIN = Route("POST", "/v1/nodes/drain", Drain, Nothing)
QUIESCE = Route("POST", "/v1/quiesce", Quiesce, Nothing)
UPLOADED = Route("GET", "/v1/uploads/{digest}", UploadRef, UploadInfo)
# The body is a tar, compressed or not, whose SHA-256 is the digest. Ask `UPLOADED` first.
UPLOAD = Route("PUT", "/v1/uploads/{digest}", UploadRef, Nothing)
IMPORT = Route("POST", "/v1/images", Import, BuildInfo)
IMAGES = Route("GET", "/v1/images", ImageQuery, ImagePage)
IMAGE = Route("GET", "/v1/images/show", ImageRef, ImageDetail)
REMOVE = Route("POST", "/v1/images/remove", Removal, Nothing)
DIFF = Route("POST", "/v1/images/diff", Comparison, BuildInfo)
# Its file is a tar of an OCI layout. A stack on the host image is refused.
EXPORT = Route("POST", "/v1/images/export", ImageRef, BuildInfo)
# For admins. The reply takes as long as the sweep does, so set no deadline.
GC = Route("POST", "/v1/images/gc", Nothing, Freed)
BUILD = Route("GET", "/v1/builds/{build_id}", BuildQuery, BuildInfo)
BUILT_FILE = Route("GET", "/v1/builds/{build_id}/file", BuildRef, bytes)
SNAPSHOT = Route("POST", "/v1/snapshots", SnapshotRequest, SnapshotInfo)

# Served by nodes, to the holder of a ticket. `calls.py` has the rest.
LIVE_OUTPUT = Route("GET", "/v1/sandbox/output", LiveOutputQuery, OutputChunk)
