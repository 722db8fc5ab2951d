"""Opens the database that `dsec.toml` names. Only a cluster on PostgreSQL loads psycopg."""

from dsec.config import DatabaseConfig
from dsec.dsecctld.db.belonging import check_never_moved
from dsec.dsecctld.db.database import Database
from dsec.dsecctld.db.sqlite import Sqlite
from dsec.errors import Unsupported
from dsec.home import Home


def open_database(home: Home, config: DatabaseConfig, *, patient: bool = False) -> Database:
    """A `patient` one waits for a server that is away. Otherwise that is an error."""
    if not config.url:
        check_never_moved(home)
        return Sqlite(home.database)
    require_psycopg()
    from dsec.dsecctld.db.postgres import Postgres

    return Postgres(home, config, patient=patient)


def require_psycopg() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise Unsupported(
            "a database in PostgreSQL needs psycopg: in DSec's folder, pip install '.[postgres]'"
        ) from None
