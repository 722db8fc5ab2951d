"""For PostgreSQL alone: sort by bytes, remember the highest id, and write tasks cheaply."""

from alembic import op

revision = "0006"
down_revision = "0005"

_SORTED_TEXT = {
    "names": ("name", "project", "owner"),
    "receipts": ("user_name", "key"),
    "sandbox_keys": ("user_name", "project", "key"),
}


def upgrade() -> None:
    if op.get_bind().dialect.name != "postgresql":
        return
    for table, columns in _SORTED_TEXT.items():
        changes = ", ".join(f'ALTER {column} TYPE varchar COLLATE "C"' for column in columns)
        op.execute(f"ALTER TABLE {table} {changes}")
    # Each row is changed two or three times, which spares its indexes if its page has room.
    op.execute("ALTER TABLE attempts SET (fillfactor = 45)")
    # Checking these would take a quarter of the server's time for each task. SQLite checks them.
    for table in ("attempts", "tasks"):
        op.drop_constraint(f"{table}_job_id_fkey", table)
    for table in ("jobs", "builds"):
        op.execute(
            f"CREATE FUNCTION note_highest_of_{table}() RETURNS trigger LANGUAGE plpgsql AS $$"
            f" BEGIN PERFORM setval('{table}_id_seq', id)"
            f" FROM (SELECT max(id) AS id FROM {table}) AS highest, {table}_id_seq"
            " WHERE id >= last_value; RETURN NULL; END $$"
        )
        op.execute(
            f"CREATE TRIGGER note_highest BEFORE DELETE ON {table}"
            f" EXECUTE FUNCTION note_highest_of_{table}()"
        )
