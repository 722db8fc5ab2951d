"""The verbs of `dsec` that keep a cluster's state: move-database, backup, restore and standby."""

from datetime import UTC, datetime
from pathlib import Path

import click

from dsec.commands.display import inert
from dsec.commands.entry import complain
from dsec.errors import InvalidRequest
from dsec.home import own_home

_FOLDER = click.Path(file_okay=False, path_type=Path)
_password_file = click.option(
    "--password-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Holds the password for the URL. By default ~/.pgpass is asked.",
)


@click.command("move-database")
@click.argument("url")
@_password_file
def move_command(url: str, password_file: Path | None) -> None:
    """Move the cluster from SQLite to the empty PostgreSQL database at URL.

    URL is like postgresql://USER@HOST:PORT/NAME. The controller stops for the copy, and sandboxes
    run on.

    Example: dsec move-database postgresql://dsec@db.example.com/dsec
    """
    from dsec.cluster.moving import move_database

    row_count = move_database(own_home(), url, password_file)
    click.echo(f"Moved {row_count:,} rows to {inert(url.partition('?')[0])}")


@click.command("backup")
@click.argument("folder", type=_FOLDER)
def backup_command(folder: Path) -> None:
    """Save the cluster's database, settings and keys in the new FOLDER, while it runs.

    A store in the cluster's folder is saved too, unless its `location` is a full path.

    Example: dsec backup /backups/monday
    """
    from dsec.cluster.backup import back_up

    label = back_up(own_home(), folder)
    click.echo(f"Saved {label.row_count:,} rows in {inert(str(folder))}")
    if label.store_left_at:
        complain("dsec", f"the store {label.store_left_at} is not in the backup; copy it yourself")


@click.command("restore")
@click.argument("folder", type=_FOLDER)
@click.option("--database", metavar="URL", help="An empty PostgreSQL database, or `sqlite`.")
@_password_file
def restore_command(folder: Path, database: str | None, password_file: Path | None) -> None:
    """Make DSEC_HOME, which must be new, from the backup in FOLDER.

    Without --database it uses the one that the cluster had, which must be empty by now.

    Example: DSEC_HOME=/srv/dsec dsec restore /backups/monday
    """
    from dsec.cluster.backup import restore

    if password_file and database in (None, "sqlite"):
        raise InvalidRequest("--password-file goes with a URL in --database")
    home = own_home()
    label = restore(home, folder, "" if database == "sqlite" else database, password_file)
    moment = datetime.fromtimestamp(label.saved_at, UTC).astimezone().isoformat(timespec="seconds")
    click.echo(f"Restored {inert(str(home.path))} as of {moment}; `dsec up` starts it.")


@click.command("standby")
@click.argument("folder", type=_FOLDER)
@click.option("--listen", metavar="HOST:PORT", help="In place of this controller's.")
def standby_command(folder: Path, listen: str | None) -> None:
    """Make the new FOLDER the home of a standby for this cluster's controller.

    Example: dsec standby /srv/dsec-standby
    """
    from dsec.cluster.backup import make_standby

    make_standby(own_home(), folder, listen)
    click.echo(f"Move {inert(str(folder))} to its host as DSEC_HOME, and run: dsec up --nodes 0")


COMMANDS = (move_command, backup_command, restore_command, standby_command)
