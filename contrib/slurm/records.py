"""Tasks as Slurm tells of them: one record each, or one for those of an array that never began."""

import math
import pwd
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import groupby

from msgspec import structs

from dsec import api
from dsec.commands import selection
from dsec.commands.asking import find_tasks
from dsec.commands.entry import SIGNALLED
from dsec.errors import NotFound, PermissionDenied
from dsec.indices import IndexSet
from dsec.states import UNFINISHED, State
from dsec.units import MIB
from libdsec.transport.blocking import Connection

# sbatch notes the script's path under this label.
COMMAND_LABEL = "sbatch-script"
# Slurm's MinJobAge: for so long squeue and scontrol still know a job that has ended.
RECENT = timedelta(seconds=300)
# Slurm's states that no task here is ever in. A filter may name them.
_ABSENT_STATES = set(
    "CG COMPLETING DL DEADLINE RD RESV_DEL_HOLD RF REQUEUE_FED RH REQUEUE_HOLD RQ REQUEUED RS"  # noqa: SIM905
    " RESIZING RV REVOKED SE SPECIAL_EXIT SI SIGNALING SO STAGE_OUT ST STOPPED".split()
)
_OOM_SIGNAL = 125


@dataclass(slots=True)
class Record:
    # Either has the job's id, name, user, state, reason, node, project, partition and times.
    task: api.QueueEntry | api.TaskInfo
    # None where the job has no array.
    indices: IndexSet | None
    # Most formats need nothing of a job's own, so it is asked for only when it is used.
    find_job: Callable[[int], api.JobInfo]

    @property
    def job(self) -> api.JobInfo:
        return self.find_job(self.task.job_id)

    @property
    def order(self) -> tuple[int, bool, int]:
        indices = self.indices or IndexSet([0])
        return self.task.job_id, len(indices) > 1, indices.first

    @property
    def id(self) -> str:
        if self.indices is None:
            return str(self.task.job_id)
        text = self.index_text
        return f"{self.task.job_id}_{text if len(self.indices) == 1 else f'[{text}]'}"

    @property
    def index_text(self) -> str:
        if self.indices is None:
            return "N/A"
        # Without steps, which submitit can't read.
        runs = (f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in self.indices.runs())
        throttle = self.term("throttle") if len(self.indices) > 1 else 0
        return ",".join(runs) + (f"%{throttle}" if throttle else "")

    def term(self, name: str) -> int:
        """A number that the queue and a job's spec both have, such as `time_limit_s`."""
        source = self.task if isinstance(self.task, api.QueueEntry) else self.job.spec
        return int(getattr(source, name) or 0)

    def text(self, name: str) -> str:
        source = self.task if isinstance(self.task, api.QueueEntry) else self.job.spec
        return str(getattr(source, name))

    @property
    def cpus(self) -> int:
        return math.ceil(self.term("cpu_millis") / 1000)

    @property
    def memory(self) -> str:
        return megabytes(self.term("memory_bytes"))

    @property
    def gres(self) -> dict[str, int]:
        return (self.task if isinstance(self.task, api.QueueEntry) else self.job.spec).gres

    @property
    def priority(self) -> int:
        is_held = self.task.reason.startswith("JobHeld")
        return self.task.priority if isinstance(self.task, api.QueueEntry) and not is_held else 0

    @property
    def state(self) -> str:
        return "SUSPENDED" if self.task.state is State.PAUSED else self.task.state.value

    @property
    def reason(self) -> str:
        """One word, as parsers expect. `dacct` has the sentence."""
        if self.task.state is State.PENDING:
            return self.task.reason or "None"
        return {
            State.FAILED: "NonZeroExitCode",
            State.TIMEOUT: "TimeLimit",
            State.OUT_OF_MEMORY: "OutOfMemory",
            State.BOOT_FAIL: "JobLaunchFailure",
            State.NODE_FAIL: "NodeDown",
        }.get(self.task.state, "None")

    @property
    def dependency(self) -> str:
        text = self.task.dependency if isinstance(self.task, api.QueueEntry) else ""
        mark = "(failed)" if self.task.reason == "DependencyNeverSatisfied" else "(unfulfilled)"
        marked = text.replace(",", f"{mark},").replace("?", f"{mark}?")
        return marked + mark if text else "(null)"

    @property
    def begin_at(self) -> datetime | None:
        begin_at = self.task.begin_at if isinstance(self.task, api.QueueEntry) else None
        return begin_at if begin_at and begin_at > datetime.now(UTC) else None

    @property
    def ended_at(self) -> datetime | None:
        return self.task.ended_at if isinstance(self.task, api.TaskInfo) else None

    @property
    def deadline(self) -> datetime | None:
        """When it ended, or must."""
        if isinstance(self.task, api.TaskInfo):
            return self.task.ended_at
        if not (self.task.started_at and self.task.time_limit_s):
            return None
        return self.task.started_at + timedelta(seconds=self.task.time_limit_s + self.task.paused_s)

    @property
    def elapsed_s(self) -> int:
        if self.task.started_at is None:
            return 0
        paused_s = self.task.paused_s if isinstance(self.task, api.QueueEntry) else 0
        until = self.ended_at or datetime.now(UTC)
        return max(int((until - self.task.started_at).total_seconds() - paused_s), 0)

    @property
    def exit(self) -> tuple[int, int]:
        """The script's exit code, and the signal that ended it."""
        task = self.task
        if not isinstance(task, api.TaskInfo):
            return 0, 0
        if task.state is State.OUT_OF_MEMORY:
            return 0, _OOM_SIGNAL
        code = task.exit_code or 0
        if code > SIGNALLED and task.reason != "NonZeroExitCode":
            return 0, code - SIGNALLED
        # Whoever reads only the code must not take the platform's failure for a success.
        return code or int(task.state in (State.BOOT_FAIL, State.NODE_FAIL)), 0

    def unfolded(self) -> Iterator["Record"]:
        if self.indices is None:
            yield self
        for index in self.indices or ():
            yield replace(self, indices=IndexSet([index]))


def find_records(
    connection: Connection,
    wanted: api.TaskFilter,
    *,
    ended: bool,
    since: datetime | None = None,
    until: datetime | None = None,
) -> list[Record]:
    """In order of id. With `ended`, also those that have ended, since `since`."""
    find_job = cache(lambda job_id: connection.call(api.JOB, api.JobRef(job_id=job_id)))
    # The queue comes first, so a task that ends between the two requests is in both, not neither.
    entries = connection.call(api.QUEUE, wanted)
    finals = tuple(state for state in wanted.states or State if state not in UNFINISHED)
    tasks = []
    if ended and finals:
        query = api.TaskQuery(**structs.asdict(wanted), since=since, until=until)
        tasks = list(find_tasks(connection, structs.replace(query, states=finals)))
    records = [Record(task, indices, find_job) for task, indices in _folded(tasks)]
    gone = {
        job_id: IndexSet(task.index or 0 for task in group)
        for job_id, group in groupby(tasks, lambda task: task.job_id)
    }
    for entry in entries:
        left = IndexSet.parse(entry.indices or "0") - gone.get(entry.job_id, IndexSet())
        if left and not (until and entry.submitted_at > until):
            records.append(Record(entry, None if entry.indices is None else left, find_job))
    return sorted(records, key=lambda record: record.order)


def _folded(tasks: list[api.TaskInfo]) -> Iterator[tuple[api.TaskInfo, IndexSet | None]]:
    for _, group in groupby(tasks, lambda task: task.job_id):
        dropped = []
        for task in group:
            if task.index is not None and task.state is State.CANCELLED and not task.started_at:
                dropped.append(task)
            else:
                yield task, None if task.index is None else IndexSet([task.index])
        if dropped:
            yield dropped[0], IndexSet(task.index or 0 for task in dropped)


def parse_ids(texts: Iterable[str]) -> tuple[str, ...]:
    """A job's only step is its script, so `12.batch` is the job."""
    return selection.parse_ids(text.replace(".batch", "") for text in texts)


def known_ids(connection: Connection, ids: tuple[str, ...]) -> tuple[str, ...]:
    """The controller refuses a list with an unknown id in it, where Slurm passes over that."""
    try:
        connection.call(api.QUEUE, api.TaskFilter(ids=ids, states=(State.COMPLETED,)))
    except (NotFound, PermissionDenied):
        half = len(ids) // 2
        return known_ids(connection, ids[:half]) + known_ids(connection, ids[half:]) if half else ()
    return ids


def parse_states(texts: Iterable[str]) -> tuple[State, ...] | None:
    """None if none is given. It is empty, and matches nothing, if no task is ever in any."""
    words = selection.parse_words(texts)
    real = [word for word in words if word.strip().upper() not in _ABSENT_STATES]
    states = selection.parse_states(real)
    # In Slurm, CONFIGURING is a kind of RUNNING.
    return (*states, *[State.CONFIGURING] * (State.RUNNING in states)) if words else None


def parse_users(texts: Iterable[str]) -> tuple[str, ...]:
    """Names or numbers."""
    return tuple(map(_user_name, selection.parse_words(texts)))


def _user_name(word: str) -> str:
    try:
        return pwd.getpwuid(int(word)).pw_name
    except (KeyError, ValueError, OverflowError):
        return word


@cache
def account_of(user: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(user)
    except KeyError:
        return None


def megabytes(size_bytes: int) -> str:
    size = math.ceil(size_bytes / MIB)
    return f"{size}M" if size % 1024 or not size else f"{size // 1024}G"


def clock(seconds: float) -> str:
    """`00:10:00` or `1-02:00:00`, as sacct and scontrol print a duration."""
    minutes, secs = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:{secs:02}"


def tres(cpus: int, memory: str, gres: dict[str, int]) -> str:
    counted = "".join(f",gres/{name}={count}" for name, count in gres.items())
    return f"cpu={cpus},mem={memory},node=1,billing={cpus}{counted}"
