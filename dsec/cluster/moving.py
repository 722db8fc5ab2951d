"""`dsec move-database`: from SQLite to PostgreSQL, while the sandboxes run on."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dsec import pidfile
from dsec.cluster import programs
from dsec.cluster.access import exclusive, require_owner
from dsec.cluster.editing import with_settings, write_whole
from dsec.cluster.transfer import Transfer, transfer
from dsec.cluster.up import start_controller
from dsec.config import DatabaseConfig, load_config
from dsec.errors import Conflict, InvalidRequest
from dsec.home import Home


def move_database(home: Home, url: str, password_file: Path | None) -> int:
    """Returns how many rows it copied. After a failure the cluster is on SQLite as before."""
    require_owner(home)
    before = load_config(home.config).database
    if before.url:
        raise Conflict(f"this cluster's database is {before.location} already")
    if not home.database.exists():
        raise Conflict(f"{home.path} has no database yet; just set `url` under [database]")
    if not url:
        raise InvalidRequest("the URL is empty; write it like postgresql://USER@HOST:PORT/NAME")
    settings = database_settings(url, password_file)
    if password_file and (path := password_file.resolve()).is_relative_to(home.path):
        # So that a backup and a standby take it along.
        settings["password_file"] = str(path.relative_to(home.path))
    order = Transfer(
        action="check",
        home=str(home.path),
        database=changed(before, settings),
        file=str(home.database),
    )
    with exclusive(home):
        text = with_settings(home.config, "database", settings)
        transfer(order)
        was_running = pidfile.holder(home.pid_file) is not None
        programs.stop_holders([home.pid_file])
        try:
            # Or a supervisor could start a controller, whose writes the copy would miss.
            with pidfile.held(home.pid_file):
                done = transfer(replace(order, action="load"))
                write_whole(home.config, text)
                write_whole(home.cluster_id, f"{done.cluster_id}\n")
                home.database.replace(home.database.with_suffix(".moved"))
        finally:
            if was_running:
                start_controller(home, [])
    return done.row_count


def database_settings(url: str, password_file: Path | None) -> dict[str, str]:
    return {"url": url, "password_file": os.path.abspath(password_file) if password_file else ""}


def changed(config: DatabaseConfig, settings: dict[str, str]) -> DatabaseConfig:
    try:
        return msgspec.convert(msgspec.to_builtins(config) | settings, DatabaseConfig)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
