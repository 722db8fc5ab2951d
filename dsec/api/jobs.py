"""Submitting jobs, and following and steering their tasks."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta

from dsec.api.base import Id, Nothing, Report, Route, Stream, Ticket, Wait
from dsec.spec import (
    NO_DENIALS,
    Denials,
    Dependencies,
    JobSpec,
    LatencyClass,
    Name,
    Nice,
    Recipients,
    Record,
    Row,
    TimeLimit,
)
from dsec.stacks import Credentials
from dsec.states import State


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
    # Each with all below it.
    projects: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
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
    # Why it waits. Of a paused task, here and elsewhere: Idle, PausedByUser, Preempted or Waking.
    reason: str
    node: str | None
    attempts: int
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    nice: int
    project: str
    qos: str
    # Its node's, or all that it may run in, with commas.
    partition: str
    constraint: str
    gres: dict[str, int]
    latency_class: LatencyClass
    priority: int
    # Those that it still waits for, as `--dependency` takes them.
    dependency: str
    comment: str
    submitted_at: datetime
    begin_at: datetime | None
    started_at: datetime | None
    # All the time that the attempt has been paused, which its time limit does not count.
    paused_s: float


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
    project: str = ""
    qos: str = ""
    partition: str = ""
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


class PriorityParts(Report, frozen=True, kw_only=True):
    """The total is the first three, less `nice`."""

    qos: int
    age: int
    fair_share: int
    nice: int
    total: int


class JobInfo(Report, frozen=True, kw_only=True):
    job_id: int
    user: str
    project: str
    # Without its environment, which may hold secrets. A manager gets no script or arguments.
    spec: JobSpec
    manifest_columns: list[str]
    task_count: int
    states: dict[State, int]
    submitted_at: datetime
    ended_at: datetime | None
    # None once it has ended.
    priority: PriorityParts | None = None
    # The quota that its tasks wait for, in words.
    full_quota: str = ""


class JobUpdate(JobRef, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Changes what is not None. Tasks that have started keep their place and their time limit."""

    name: Name | None = None
    comment: Name | None = None
    qos: Name | None = None
    nice: Nice | None = None
    partitions: tuple[Name, ...] | None = None
    constraint: Name | None = None
    throttle: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    time_limit_s: TimeLimit | None = None
    begin_at: Annotated[float, Meta(ge=0, le=2**37)] | None = None
    dependencies: Dependencies | None = None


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
    # Once it has ended.
    denials: Denials = NO_DENIALS


class TaskDetail(Report, frozen=True, kw_only=True):
    task: TaskInfo
    attempts: list[AttemptInfo]
    # As in `JobInfo`.
    full_quota: str = ""


class Steering(TaskFilter, frozen=True, kw_only=True):
    """An action on the tasks that match. A filter with no field set is refused."""

    # "stop" takes only interactive tasks: one that runs ends COMPLETED, one that waits CANCELLED.
    # "pause" and "resume" are answered once the nodes have confirmed them.
    action: Literal[
        "cancel", "stop", "signal", "hold", "release", "requeue", "retry", "pause", "resume"
    ]
    signal: Annotated[int, Meta(ge=1, le=64)] | None = None
    recipients: Recipients = "all"


class Steered(Report, frozen=True, kw_only=True):
    task_count: int
    # Of those, how many a pause or a resume did not change: they were so, or wait for their CPUs.
    unchanged_count: int = 0


class OutputQuery(TaskRef, frozen=True, kw_only=True):
    stream: Stream = "stdout"
    # Counts every byte that the task wrote, kept or not.
    offset: Id = 0
    # Zero is the latest.
    attempt: Id = 0
    wait_s: Wait = 0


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


SUBMIT = Route("POST", "/v1/jobs", Submission, Submitted)
JOB = Route("GET", "/v1/jobs/{job_id}", JobRef, JobInfo)
UPDATE = Route("POST", "/v1/jobs/{job_id}/update", JobUpdate, Nothing)
PROGRESS = Route("GET", "/v1/jobs/{job_id}/progress", ProgressQuery, Progress)
RESULTS = Route("GET", "/v1/jobs/{job_id}/results", ResultsQuery, ResultsPage)
TASK = Route("GET", "/v1/jobs/{job_id}/tasks/{index}", TaskRef, TaskDetail)
OUTPUT = Route("GET", "/v1/jobs/{job_id}/tasks/{index}/output", OutputQuery, OutputChunk)
# A tar archive of regular files, named from the task's folder, or from / without the slash.
COLLECTED = Route(
    "GET", "/v1/jobs/{job_id}/tasks/{index}/collected", TaskRef, bytes, "application/x-tar"
)
QUEUE = Route("GET", "/v1/queue", TaskFilter, list[QueueEntry])
TASKS = Route("GET", "/v1/tasks", TaskQuery, TaskPage)
STEER = Route("POST", "/v1/tasks/steer", Steering, Steered)
# Served by nodes, to the holder of a ticket. `calls.py` has the rest.
LIVE_OUTPUT = Route("GET", "/v1/sandbox/output", LiveOutputQuery, OutputChunk)
