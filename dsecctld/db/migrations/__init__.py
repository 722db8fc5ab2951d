"""Brings a database up to the tables of this release, with Alembic. The steps are in `versions`."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from dsec.errors import Unsupported

# The newest revision. Knowing it spares most starts the time that Alembic takes to load.
HEAD = "0008"


def upgrade(connection: Connection) -> None:
    revision = None
    if inspect(connection).has_table("alembic_version"):
        revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision == HEAD:
        return
    if revision is not None and revision > HEAD:
        raise Unsupported("the database was written by a newer release of DSec; install that one")

    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
