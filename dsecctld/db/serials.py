"""The highest id that a table has ever held, so that no id is given twice."""

from sqlalchemy import Connection, Table, func, select, text


def highest_id_ever(connection: Connection, table: Table) -> int:
    """Rows that have been deleted count too."""
    if connection.dialect.name == "sqlite":
        query = text("SELECT seq FROM sqlite_sequence WHERE name = :name")
        return connection.scalar(query, {"name": table.name}) or 0
    # A row that brings its own id leaves the sequence behind. A trigger moves it before a deletion.
    noted = connection.scalar(text(f"SELECT last_value FROM {table.name}_id_seq WHERE is_called"))
    return max(noted or 0, connection.scalar(select(func.max(table.c.id))) or 0)


def set_highest_id(connection: Connection, table: Table, highest: int) -> None:
    values = {"name": table.name, "highest": highest}
    if connection.dialect.name == "sqlite":
        connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
        connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :highest)"), values)
    elif highest:
        connection.execute(text(f"SELECT setval('{table.name}_id_seq', :highest)"), values)
