"""The tables. Times are seconds since the epoch, and blobs are MessagePack unless they say.

A waiting task has no row of its own: it is an index of its job that has neither a final row in
`tasks` nor an open one in `attempts`. A change here needs a migration.
"""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer, text
from sqlmodel import Field, SQLModel

# In SQLite only a key of the type INTEGER counts by itself.
_SERIAL: Any = BigInteger().with_variant(Integer(), "sqlite")
_NEVER_REUSED = {"sqlite_autoincrement": True}


def _index_of_open(name: str, *columns: str) -> Index:
    """Lets a start find what is unfinished without reading the history."""
    where = text("ended_at IS NULL")
    return Index(name, *columns, sqlite_where=where, postgresql_where=where)


class ClusterRow(SQLModel, table=True):
    __tablename__ = "cluster"

    id: str = Field(primary_key=True)
    epoch: int = Field(sa_type=BigInteger)
    # Random bytes, from which each node's ticket key is derived.
    secret: bytes


class TokenRow(SQLModel, table=True):
    __tablename__ = "tokens"

    sha256: str = Field(primary_key=True)
    user_name: str
    # The holder's Unix account, if there is one.
    uid: int | None = Field(sa_type=BigInteger)
    # Separated by spaces.
    scopes: str
    comment: str | None
    created_at: float = Field(sa_type=Double)


class ReceiptRow(SQLModel, table=True):
    """The reply to a request that carried an idempotency key."""

    __tablename__ = "receipts"
    __table_args__ = (Index("receipts_by_key", "user_name", "key", unique=True), _NEVER_REUSED)

    id: int = Field(primary_key=True, sa_type=_SERIAL)
    user_name: str
    key: str
    request_sha256: str
    reply: bytes


class NodeRow(SQLModel, table=True):
    __tablename__ = "nodes"

    name: str = Field(primary_key=True)
    offer: bytes
    # Where it last served its sandboxes, so that tickets don't wait for it to dial again.
    unix_url: str
    tcp_url: str
    # None unless it is drained.
    drain_reason: str | None


class JobRow(SQLModel, table=True):
    __tablename__ = "jobs"
    __table_args__ = (_index_of_open("unfinished_jobs", "id"), _NEVER_REUSED)

    id: int = Field(primary_key=True, sa_type=_SERIAL)
    user_name: str
    project: str
    # None where its tasks differ in name.
    name: str | None
    submitted_at: float = Field(sa_type=Double)
    ended_at: float | None = Field(sa_type=Double)
    # The text of an `IndexSet` each. `held` may still name tasks that have ended.
    indices: str
    held: str
    terms: bytes


class DefinitionRow(SQLModel, table=True):
    """The bulky parts of a job, which listings never read."""

    __tablename__ = "definitions"

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    row_limits: bytes | None
    manifest_columns: bytes
    account: bytes
    spec: bytes


class ManifestRow(SQLModel, table=True):
    __tablename__ = "manifest_rows"

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    task_index: int = Field(primary_key=True)
    # One JSON object, as it was submitted.
    data: bytes


class InteractiveSpecRow(SQLModel, table=True):
    """One for each of the job's `Terms.variants`, however many tasks share it."""

    __tablename__ = "interactive_specs"

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    variant: int = Field(primary_key=True)
    spec: bytes


class SandboxKeyRow(SQLModel, table=True):
    """The interactive task that was last created with this key."""

    __tablename__ = "sandbox_keys"
    __table_args__ = ({"sqlite_with_rowid": False},)

    user_name: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    job_id: int = Field(foreign_key="jobs.id", sa_type=BigInteger)
    task_index: int
    # As users write it.
    task_id: str


class TaskRow(SQLModel, table=True):
    """Exists once the task has ended, or one of its attempts has."""

    __tablename__ = "tasks"
    __table_args__ = (
        Index("tasks_by_end", "job_id", "sequence"),
        {"sqlite_with_rowid": False},
    )

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    task_index: int = Field(primary_key=True)
    # Final, or PENDING for a task that runs again.
    state: str
    attempts: int
    failures: int
    losses: int
    # Grows with each end of a task of the job.
    sequence: int = Field(sa_type=BigInteger)
    # The attempt whose outcome is the task's. None if the task ended as it waited.
    final_attempt: int | None
    # Why it did, unless it was cancelled.
    reason: str | None
    exit_code: int | None
    ended_at: float | None = Field(sa_type=Double)


class AttemptRow(SQLModel, table=True):
    """Written at placement, and open until `ended_at` is set with the rest of the outcome."""

    __tablename__ = "attempts"
    __table_args__ = (_index_of_open("open_attempts", "job_id", "task_index"),)

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    task_index: int = Field(primary_key=True)
    number: int = Field(primary_key=True)
    node: str
    incarnation: str
    # The `Purpose` of a stop that was ordered.
    stopping: str | None
    state: str | None
    reason: str | None
    exit_code: int | None
    # Set while the attempt is open only if its task must not run again.
    started_at: float | None = Field(sa_type=Double)
    ended_at: float | None = Field(sa_type=Double)
    cpu_seconds: float | None = Field(sa_type=Double)
    max_memory_bytes: int | None = Field(sa_type=BigInteger)
    collected_files: int | None
    # JSON.
    result: bytes | None
    # A `KeptOutput` each.
    stdout: bytes | None
    stderr: bytes | None


class JobStackRow(SQLModel, table=True):
    """One for each of the job's different stacks. A job on the host image alone has none."""

    __tablename__ = "job_stacks"

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    number: int = Field(primary_key=True)
    # All of it is built.
    ready: bool
    pin: bytes


class TaskSnapshotRow(SQLModel, table=True):
    """The name that the task's snapshot gets if the task completes."""

    __tablename__ = "task_snapshots"
    __table_args__ = ({"sqlite_with_rowid": False},)

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    task_index: int = Field(primary_key=True)
    name: str


class NameRow(SQLModel, table=True):
    """An image, a workspace or a toolkit, whose layers are all in the store."""

    __tablename__ = "names"
    __table_args__ = (Index("names_by_task", "task"),)

    name: str = Field(primary_key=True)
    user_name: str = Field(primary_key=True)
    shared: bool
    kind: str
    source: str
    stack: bytes
    created_at: float = Field(sa_type=Double)
    # These are a snapshot's: its task's id, whether the sandbox asked for it, and its `Dropped`.
    task: str | None
    by_itself: bool
    dropped: bytes | None
    # Set where the name is only a reference.
    expires_at: float | None = Field(sa_type=Double)


class BuildRow(SQLModel, table=True):
    """Once it has ended it has a stack, a file or an error. gc deletes it before its layers."""

    __tablename__ = "builds"
    __table_args__ = (
        Index("builds_by_work", "work_key"),
        _index_of_open("open_builds", "id"),
        _NEVER_REUSED,
    )

    id: int = Field(primary_key=True, sa_type=_SERIAL)
    work_key: str
    work: bytes
    had_login: bool
    # The last that it was given to, and when it was first given to one.
    node: str | None
    started_at: float | None = Field(sa_type=Double)
    ended_at: float | None = Field(sa_type=Double)
    stack: bytes | None
    file: str | None
    error: str | None
    warning: str | None


class BuildUserRow(SQLModel, table=True):
    """A user who asked for the build, and so may follow it and read its file."""

    __tablename__ = "build_users"

    build_id: int = Field(primary_key=True, foreign_key="builds.id", sa_type=BigInteger)
    user_name: str = Field(primary_key=True)


class ImportRow(SQLModel, table=True):
    """A name that a build under way will give. Whatever gives that name meanwhile deletes it."""

    __tablename__ = "imports"
    __table_args__ = (Index("imports_by_build", "build_id"),)

    name: str = Field(primary_key=True)
    user_name: str = Field(primary_key=True)
    build_id: int = Field(foreign_key="builds.id", sa_type=BigInteger)
    shared: bool
    kind: str
    source: str
    created_at: float = Field(sa_type=Double)


class UploadRow(SQLModel, table=True):
    """The user has sent this archive, so knowing its digest is not all that they have."""

    __tablename__ = "uploads"

    digest: str = Field(primary_key=True)
    user_name: str = Field(primary_key=True)
    # Until then it is kept for its own sake. None once it has been used.
    fresh_until: float | None = Field(sa_type=Double)


metadata = SQLModel.metadata
cluster = metadata.tables["cluster"]
tokens = metadata.tables["tokens"]
receipts = metadata.tables["receipts"]
nodes = metadata.tables["nodes"]
jobs = metadata.tables["jobs"]
definitions = metadata.tables["definitions"]
manifest_rows = metadata.tables["manifest_rows"]
interactive_specs = metadata.tables["interactive_specs"]
sandbox_keys = metadata.tables["sandbox_keys"]
tasks = metadata.tables["tasks"]
attempts = metadata.tables["attempts"]
job_stacks = metadata.tables["job_stacks"]
task_snapshots = metadata.tables["task_snapshots"]
names = metadata.tables["names"]
builds = metadata.tables["builds"]
build_users = metadata.tables["build_users"]
imports = metadata.tables["imports"]
uploads = metadata.tables["uploads"]
