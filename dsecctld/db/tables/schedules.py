"""Jobs that are submitted on a schedule, and how far retention and gc have come."""

from sqlalchemy import BigInteger, Double, Index, text
from sqlmodel import Field, SQLModel

from dsec.dsecctld.db.tables.columns import NEVER_REUSED, SERIAL
from dsec.dsecctld.db.tables.queue import jobs, sandbox_keys


class ScheduleRow(SQLModel, table=True):
    __tablename__ = "schedules"
    __table_args__ = (NEVER_REUSED,)

    id: int = Field(primary_key=True, sa_type=SERIAL)
    user_name: str
    # The token that it was made with. Empty for a user whom the kernel named.
    token_sha256: str
    account: bytes
    project: str
    name: str
    cron: str
    time_zone: str
    task_count: int
    created_at: float = Field(sa_type=Double)
    # It only grows, and does so in the transaction that stores the firing's job.
    due_at: float = Field(sa_type=Double)
    # Retention may have deleted that job.
    last_job_id: int | None = Field(sa_type=BigInteger)
    last_run_at: float | None = Field(sa_type=Double)
    error: str


class ScheduledSubmissionRow(SQLModel, table=True):
    """The bulky part of a schedule, which a firing never has to write again."""

    __tablename__ = "scheduled_submissions"

    schedule_id: int = Field(primary_key=True, foreign_key="schedules.id", sa_type=BigInteger)
    # JSON, as its rows are.
    submission: bytes


class ScheduleUploadRow(SQLModel, table=True):
    """A folder that the schedule's jobs are built from, so gc leaves it."""

    __tablename__ = "schedule_uploads"

    schedule_id: int = Field(primary_key=True, foreign_key="schedules.id", sa_type=BigInteger)
    digest: str = Field(primary_key=True)


class ChoreRow(SQLModel, table=True):
    __tablename__ = "chores"

    name: str = Field(primary_key=True)
    done_until: float = Field(sa_type=Double)


# For retention.
_ENDED = text("ended_at IS NOT NULL")
Index("jobs_by_end", jobs.c.ended_at, jobs.c.id, sqlite_where=_ENDED, postgresql_where=_ENDED)
Index("sandbox_keys_by_job", sandbox_keys.c.job_id)

schedules = SQLModel.metadata.tables["schedules"]
scheduled_submissions = SQLModel.metadata.tables["scheduled_submissions"]
schedule_uploads = SQLModel.metadata.tables["schedule_uploads"]
chores = SQLModel.metadata.tables["chores"]
