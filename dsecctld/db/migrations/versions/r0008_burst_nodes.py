"""The nodes that pools have borrowed."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "burst_nodes",
        sa.Column("node", sa.String, primary_key=True),
        sa.Column("launch_id", sa.String, nullable=False),
        sa.Column("pool_name", sa.String, nullable=False),
        sa.Column("pool", sa.LargeBinary, nullable=False),
    )
