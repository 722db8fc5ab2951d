"""What several tables declare alike."""

from typing import Any

from sqlalchemy import BigInteger, Index, Integer, text

# In SQLite only a key of the type INTEGER counts by itself.
SERIAL: Any = BigInteger().with_variant(Integer(), "sqlite")
NEVER_REUSED = {"sqlite_autoincrement": True}


def index_of_open(name: str, *columns: str) -> Index:
    """Lets a start find what is unfinished without reading the history."""
    where = text("ended_at IS NULL")
    return Index(name, *columns, sqlite_where=where, postgresql_where=where)
