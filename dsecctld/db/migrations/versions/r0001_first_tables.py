"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_OPEN = sa.text("ended_at IS NULL")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _job_id() -> sa.Column[int]:
    return sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True)


def _key(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String, primary_key=True) for name in names]


def upgrade() -> None:
    _create_jobs()
    _create_images()


def _create_jobs() -> None:
    op.create_table(
        "cluster",
        sa.Column("id", sa.String, primary_key=True),
        *_required(sa.BigInteger, "epoch"),
        *_required(sa.LargeBinary, "secret"),
    )
    op.create_table(
        "tokens",
        sa.Column("sha256", sa.String, primary_key=True),
        *_required(sa.String, "user_name", "scopes"),
        sa.Column("uid", sa.BigInteger),
        sa.Column("comment", sa.String),
        *_required(sa.Double, "created_at"),
    )
    op.create_table(
        "receipts",
        sa.Column("id", _SERIAL, primary_key=True),
        *_required(sa.String, "user_name", "key", "request_sha256"),
        *_required(sa.LargeBinary, "reply"),
        sqlite_autoincrement=True,
    )
    op.create_index("receipts_by_key", "receipts", ["user_name", "key"], unique=True)
    op.create_table(
        "nodes",
        sa.Column("name", sa.String, primary_key=True),
        *_required(sa.LargeBinary, "offer"),
        *_required(sa.String, "unix_url", "tcp_url"),
        sa.Column("drain_reason", sa.String),
    )
    op.create_table(
        "jobs",
        sa.Column("id", _SERIAL, primary_key=True),
        *_required(sa.String, "user_name", "project"),
        sa.Column("name", sa.String),
        *_required(sa.Double, "submitted_at"),
        sa.Column("ended_at", sa.Double),
        *_required(sa.String, "indices", "held"),
        *_required(sa.LargeBinary, "terms"),
        sqlite_autoincrement=True,
    )
    op.create_index("unfinished_jobs", "jobs", ["id"], sqlite_where=_OPEN, postgresql_where=_OPEN)
    op.create_table(
        "definitions",
        _job_id(),
        sa.Column("row_limits", sa.LargeBinary),
        *_required(sa.LargeBinary, "manifest_columns", "account", "spec"),
    )
    op.create_table(
        "manifest_rows",
        _job_id(),
        sa.Column("task_index", sa.Integer, primary_key=True),
        *_required(sa.LargeBinary, "data"),
    )
    op.create_table(
        "interactive_specs",
        _job_id(),
        sa.Column("variant", sa.Integer, primary_key=True),
        *_required(sa.LargeBinary, "spec"),
    )
    op.create_table(
        "sandbox_keys",
        sa.Column("user_name", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), nullable=False),
        *_required(sa.Integer, "task_index"),
        *_required(sa.String, "task_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "tasks",
        _job_id(),
        sa.Column("task_index", sa.Integer, primary_key=True),
        *_required(sa.String, "state"),
        *_required(sa.Integer, "attempts", "failures", "losses"),
        *_required(sa.BigInteger, "sequence"),
        sa.Column("final_attempt", sa.Integer),
        sa.Column("reason", sa.String),
        sa.Column("exit_code", sa.Integer),
        sa.Column("ended_at", sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_index("tasks_by_end", "tasks", ["job_id", "sequence"])
    op.create_table(
        "attempts",
        _job_id(),
        sa.Column("task_index", sa.Integer, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        *_required(sa.String, "node", "incarnation"),
        sa.Column("stopping", sa.String),
        sa.Column("state", sa.String),
        sa.Column("reason", sa.String),
        sa.Column("exit_code", sa.Integer),
        sa.Column("started_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        sa.Column("cpu_seconds", sa.Double),
        sa.Column("max_memory_bytes", sa.BigInteger),
        sa.Column("collected_files", sa.Integer),
        sa.Column("result", sa.LargeBinary),
        sa.Column("stdout", sa.LargeBinary),
        sa.Column("stderr", sa.LargeBinary),
    )
    op.create_index(
        "open_attempts",
        "attempts",
        ["job_id", "task_index"],
        sqlite_where=_OPEN,
        postgresql_where=_OPEN,
    )


def _create_images() -> None:
    op.create_table(
        "job_stacks",
        _job_id(),
        sa.Column("number", sa.Integer, primary_key=True),
        *_required(sa.Boolean, "ready"),
        *_required(sa.LargeBinary, "pin"),
    )
    op.create_table(
        "task_snapshots",
        _job_id(),
        sa.Column("task_index", sa.Integer, primary_key=True),
        *_required(sa.String, "name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "names",
        *_key("name", "user_name"),
        *_required(sa.Boolean, "shared", "by_itself"),
        *_required(sa.String, "kind", "source"),
        *_required(sa.Double, "created_at"),
        sa.Column("task", sa.String),
        sa.Column("expires_at", sa.Double),
        *_required(sa.LargeBinary, "stack"),
        sa.Column("dropped", sa.LargeBinary),
    )
    op.create_index("names_by_task", "names", ["task"])
    op.create_table(
        "builds",
        sa.Column("id", _SERIAL, primary_key=True),
        *_required(sa.String, "work_key"),
        *_required(sa.LargeBinary, "work"),
        *_required(sa.Boolean, "had_login"),
        sa.Column("node", sa.String),
        sa.Column("started_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        sa.Column("stack", sa.LargeBinary),
        sa.Column("file", sa.String),
        sa.Column("error", sa.String),
        sa.Column("warning", sa.String),
        sqlite_autoincrement=True,
    )
    op.create_index("builds_by_work", "builds", ["work_key"])
    op.create_index("open_builds", "builds", ["id"], sqlite_where=_OPEN, postgresql_where=_OPEN)
    op.create_table(
        "build_users",
        sa.Column("build_id", sa.BigInteger, sa.ForeignKey("builds.id"), primary_key=True),
        *_key("user_name"),
    )
    op.create_table(
        "imports",
        *_key("name", "user_name"),
        sa.Column("build_id", sa.BigInteger, sa.ForeignKey("builds.id"), nullable=False),
        *_required(sa.Boolean, "shared"),
        *_required(sa.String, "kind", "source"),
        *_required(sa.Double, "created_at"),
    )
    op.create_index("imports_by_build", "imports", ["build_id"])
    op.create_table("uploads", *_key("digest", "user_name"), sa.Column("fresh_until", sa.Double))
