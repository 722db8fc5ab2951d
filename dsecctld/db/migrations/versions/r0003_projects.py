"""Projects, and names that belong to them."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _texts(*names: str, key: bool = False) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String, primary_key=key, nullable=False) for name in names]


def upgrade() -> None:
    _create_projects()
    _move_names_to_default()


def _create_projects() -> None:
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


def _move_names_to_default() -> None:
    op.drop_index("names_by_task")
    op.drop_index("imports_by_build")
    place = {"project": "'default'", "owner": "CASE WHEN shared THEN '' ELSE user_name END"}
    _rebuild(
        "names",
        place | {"shared_from": "NULL"},
        *_texts("name", "project", "owner", key=True),
        *_texts("user_name", "kind", "source"),
        sa.Column("shared_from", sa.String),
        sa.Column("by_itself", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("task", sa.String),
        sa.Column("expires_at", sa.Double),
        sa.Column("stack", sa.LargeBinary, nullable=False),
        sa.Column("dropped", sa.LargeBinary),
    )
    _rebuild(
        "imports",
        place,
        *_texts("name", "project", "owner", key=True),
        *_texts("user_name", "kind", "source"),
        sa.Column("build_id", sa.BigInteger, sa.ForeignKey("builds.id"), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    _rebuild(
        "build_users",
        {"project": "'default'", "refusal": "NULL"},
        sa.Column("build_id", sa.BigInteger, sa.ForeignKey("builds.id"), primary_key=True),
        *_texts("user_name", "project", key=True),
        sa.Column("refusal", sa.String),
    )
    _rebuild(
        "uploads",
        {"project": "'default'", "size_bytes": "0"},
        *_texts("digest", "user_name", "project", key=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("fresh_until", sa.Double),
    )
    op.create_index("names_by_task", "names", ["task"])
    op.create_index("imports_by_build", "imports", ["build_id"])


def _rebuild(table: str, new_values: dict[str, str], *columns: sa.Column[Any]) -> None:
    """SQLite can't change a key in place. Of two admins' equal names, one is kept."""
    names = [column.name for column in columns]
    values = ", ".join(new_values.get(name, name) for name in names)
    op.create_table(f"new_{table}", *columns)
    op.execute(
        f"INSERT INTO new_{table} ({', '.join(names)}) SELECT {values} FROM {table}"
        " WHERE true ON CONFLICT DO NOTHING"
    )
    op.drop_table(table)
    op.rename_table(f"new_{table}", table)
