"""The cluster, its nodes, and its jobs with their tasks and attempts."""

from sqlalchemy import BigInteger, Double, Index
from sqlmodel import Field, SQLModel

from dsec.dsecctld.db.tables.columns import NEVER_REUSED, SERIAL, index_of_open


class ClusterRow(SQLModel, table=True):
    __tablename__ = "cluster"

    id: str = Field(primary_key=True)
    epoch: int = Field(sa_type=BigInteger)
    # Random bytes, from which each node's ticket key is derived.
    secret: bytes


class ReceiptRow(SQLModel, table=True):
    """The reply to a request that carried an idempotency key."""

    __tablename__ = "receipts"
    __table_args__ = (Index("receipts_by_key", "user_name", "key", unique=True), NEVER_REUSED)

    id: int = Field(primary_key=True, sa_type=SERIAL)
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
    __table_args__ = (index_of_open("unfinished_jobs", "id"), NEVER_REUSED)

    id: int = Field(primary_key=True, sa_type=SERIAL)
    user_name: str
    project: str
    # None where its tasks differ in name.
    name: str | None
    submitted_at: float = Field(sa_type=Double)
    ended_at: float | None = Field(sa_type=Double)
    # The text of an `IndexSet` each. `held` may still name tasks that have ended.
    indices: str
    held: str
    # Those of `held` that their user can't release.
    admin_held: str | None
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
    project: str = Field(primary_key=True)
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
    __table_args__ = (index_of_open("open_attempts", "job_id", "task_index"),)

    job_id: int = Field(primary_key=True, foreign_key="jobs.id", sa_type=BigInteger)
    task_index: int = Field(primary_key=True)
    number: int = Field(primary_key=True)
    node: str
    incarnation: str
    # As they were at placement.
    partition_name: str | None
    time_limit_s: int | None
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
    # `Denials`, if there were any.
    denials: bytes | None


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


class UsageRow(SQLModel, table=True):
    """What a user has used of the cluster in a project, decayed until `saved_at`."""

    __tablename__ = "usage"

    project: str = Field(primary_key=True)
    user_name: str = Field(primary_key=True)
    cpu_s: float = Field(sa_type=Double)
    saved_at: float = Field(sa_type=Double)


cluster = SQLModel.metadata.tables["cluster"]
receipts = SQLModel.metadata.tables["receipts"]
nodes = SQLModel.metadata.tables["nodes"]
jobs = SQLModel.metadata.tables["jobs"]
definitions = SQLModel.metadata.tables["definitions"]
manifest_rows = SQLModel.metadata.tables["manifest_rows"]
interactive_specs = SQLModel.metadata.tables["interactive_specs"]
sandbox_keys = SQLModel.metadata.tables["sandbox_keys"]
tasks = SQLModel.metadata.tables["tasks"]
attempts = SQLModel.metadata.tables["attempts"]
job_stacks = SQLModel.metadata.tables["job_stacks"]
task_snapshots = SQLModel.metadata.tables["task_snapshots"]
usage = SQLModel.metadata.tables["usage"]

# Joins a task to the attempt whose outcome is its own.
IS_FINAL_ATTEMPT = (
    (attempts.c.job_id == tasks.c.job_id)
    & (attempts.c.task_index == tasks.c.task_index)
    & (attempts.c.number == tasks.c.final_attempt)
)
# Retention empties a job's indices before it deletes any of its rows.
IS_KEPT = jobs.c.indices != ""
