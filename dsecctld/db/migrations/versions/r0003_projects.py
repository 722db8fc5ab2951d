"""Projects, and names that belong to them."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "projects",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("description", sa.String, nullable=False),
        sa.Column("shares", sa.Integer, nullable=False),
        sa.Column("quota", sa.LargeBinary, nullable=False),
        sa.Column("qos", sa.LargeBinary, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "members",
        sa.Column("project", sa.String, primary_key=True),
        sa.Column("user_name", sa.String, primary_key=True),
        sa.Column("role", sa.String, nullable=False),
    )
    op.create_table(
        "default_projects",
        sa.Column("user_name", sa.String, primary_key=True),
        sa.Column("project", sa.String, nullable=False),
    )
    op.add_column("tokens", sa.Column("project", sa.String))
    op.add_column("tokens", sa.Column("parent", sa.String))
    op.add_column("tokens", sa.Column("expires_at", sa.Double))
    op.add_column("tokens", sa.Column("revoked_at", sa.Double))
    op.execute("UPDATE tokens SET scopes = scopes || ' manage'")
