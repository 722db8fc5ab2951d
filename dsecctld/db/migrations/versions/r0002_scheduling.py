"""Fair share usage, what an attempt was placed with, admins' holds, and keys for each project."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "usage",
        sa.Column("project", sa.String, primary_key=True),
        sa.Column("user_name", sa.String, primary_key=True),
        sa.Column("cpu_s", sa.Double, nullable=False),
        sa.Column("saved_at", sa.Double, nullable=False),
    )
    op.add_column("attempts", sa.Column("partition_name", sa.String))
    op.add_column("attempts", sa.Column("time_limit_s", sa.Integer))
    op.add_column("jobs", sa.Column("admin_held", sa.String))
    op.rename_table("sandbox_keys", "old_keys")
    op.create_table(
        "sandbox_keys",
        sa.Column("user_name", sa.String, primary_key=True),
        sa.Column("project", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), nullable=False),
        sa.Column("task_index", sa.Integer, nullable=False),
        sa.Column("task_id", sa.String, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute(
        "INSERT INTO sandbox_keys"
        " SELECT user_name, 'default', key, job_id, task_index, task_id FROM old_keys"
    )
    op.drop_table("old_keys")
