"""Schedules, and what retention needs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_ENDED = sa.text("ended_at IS NOT NULL")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _schedule_id() -> sa.Column[int]:
    return sa.Column("schedule_id", sa.BigInteger, sa.ForeignKey("schedules.id"), primary_key=True)


def upgrade() -> None:
    op.create_table(
        "schedules",
        sa.Column("id", _SERIAL, primary_key=True),
        *_required(sa.String, "user_name", "token_sha256"),
        *_required(sa.LargeBinary, "account"),
        *_required(sa.String, "project", "name", "cron", "time_zone"),
        *_required(sa.Integer, "task_count"),
        *_required(sa.Double, "created_at", "due_at"),
        sa.Column("last_job_id", sa.BigInteger),
        sa.Column("last_run_at", sa.Double),
        *_required(sa.String, "error"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "scheduled_submissions", _schedule_id(), *_required(sa.LargeBinary, "submission")
    )
    op.create_table(
        "schedule_uploads", _schedule_id(), sa.Column("digest", sa.String, primary_key=True)
    )
    op.create_table(
        "chores",
        sa.Column("name", sa.String, primary_key=True),
        *_required(sa.Double, "done_until"),
    )
    op.create_index(
        "jobs_by_end", "jobs", ["ended_at", "id"], sqlite_where=_ENDED, postgresql_where=_ENDED
    )
    op.create_index("sandbox_keys_by_job", "sandbox_keys", ["job_id"])
