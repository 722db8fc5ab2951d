"""`dsec backup`, `dsec restore` and `dsec standby`: copies of what a controller's folder holds.

A backup is a folder with `backup.json`, the database as `dsec.db`, and the other files in `home/`.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from dsec import __version__
from dsec.cluster.access import require_owner
from dsec.cluster.editing import flush, with_settings, write_whole
from dsec.cluster.moving import changed, database_settings
from dsec.cluster.transfer import Transfer, transfer
from dsec.config import Config, load_config
from dsec.errors import Conflict, InvalidRequest, StorageFailed
from dsec.home import Home
from dsec.store.ownership import owner_file

_LABEL, _DATABASE, _FILES = "backup.json", "dsec.db", "home"


class Label(Struct, frozen=True, kw_only=True):
    release: str
    saved_at: float
    row_count: int
    # Where the store is, if the backup does not hold it.
    store_left_at: str


def back_up(home: Home, folder: Path) -> Label:
    """The cluster may run meanwhile."""
    require_owner(home)
    config, saved_at = load_config(home.config), time.time()
    if not (home.cluster_id if config.database.url else home.database).exists():
        raise Conflict(f"no controller has run in {home.path}")
    store = _within(home, config.store.location) if not config.store.is_s3 else None
    if store and folder.resolve().is_relative_to(home.path / store):
        raise InvalidRequest(f"{folder} is in the store, which the backup is to hold")
    with _new_folder(folder) as draft:
        file = str(draft / _DATABASE)
        done = transfer(
            Transfer(action="save", home=str(home.path), database=config.database, file=file)
        )
        _copy_files(home, config, draft / _FILES, home.path / "nodes.json")
        # After the database, since the store gets an object before any row names it.
        if store:
            _copy_tree(home.path / store, draft / _FILES / store)
        label = Label(
            release=__version__,
            saved_at=saved_at,
            row_count=done.row_count,
            store_left_at="" if store else config.store.location,
        )
        (draft / _LABEL).write_bytes(msgspec.json.encode(label) + b"\n")
    return label


def restore(home: Home, folder: Path, url: str | None, password_file: Path | None) -> Label:
    """Into a new folder. `url` replaces the one that the cluster had, and "" is SQLite."""
    try:
        label = msgspec.json.decode((folder / _LABEL).read_bytes(), type=Label)
        (folder / _DATABASE).stat()
    except (OSError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"{folder} is no backup of `dsec backup`: {error}") from None
    with _new_folder(home.path) as path:
        draft = Home(path)
        _copy_tree(folder / _FILES, path)
        path.chmod(0o711)
        draft.create()
        database = load_config(draft.config).database
        if url is not None:
            settings = database_settings(url, password_file)
            database = changed(database, settings)
            write_whole(draft.config, with_settings(draft.config, "database", settings))
        # An older release's is upgraded first, and the backup must stay as it is.
        copy = Path(shutil.copyfile(folder / _DATABASE, draft.database.with_suffix(".saved")))
        done = transfer(
            Transfer(
                action="load",
                home=str(path),
                database=database,
                file=str(copy),
                saved_at=label.saved_at,
            )
        )
        copy.unlink()
        if database.url:
            write_whole(draft.cluster_id, f"{done.cluster_id}\n")
    return label


def make_standby(home: Home, folder: Path, listen: str | None) -> None:
    require_owner(home)
    config = load_config(home.config)
    if not (config.database.url and home.cluster_id.exists()):
        raise Conflict("a standby needs a cluster on PostgreSQL; see `dsec move-database --help`")
    if not (config.store.is_s3 or os.path.isabs(config.store.location)):
        raise Conflict(
            f"a standby could not reach the store {home.path / config.store.location}; set"
            " `location` under [store] to S3, or to the full path of a folder that hosts share"
        )
    with _new_folder(folder) as draft:
        _copy_files(home, config, draft, home.cluster_id)
        draft.chmod(0o711)
        if listen is not None:
            path = Home(draft).config
            write_whole(path, with_settings(path, "controller", {"listen": listen}))


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """It appears whole and on disk, or not at all."""
    folder = folder.resolve()
    try:
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise Conflict(f"{folder} exists and is not empty; name a new folder")
        if folder.is_mount():
            raise Conflict(f"{folder} is a mount point; name a new folder below it")
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{folder.name}.partial-", dir=folder.parent))
        try:
            yield draft
            for parent, _, names in os.walk(draft):
                for name in (*names, ""):
                    flush(os.path.join(parent, name))
            draft.replace(folder)
            flush(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise StorageFailed(f"can't make {folder}: {error.strerror}{where}") from None


def _within(home: Home, name: str) -> Path | None:
    """A setting's path, if that moves with the cluster's folder."""
    path = Path(os.path.normpath(os.path.expanduser(name)))
    return path if path.parts and not path.is_absolute() and ".." not in path.parts else None


def _copy_files(home: Home, config: Config, target: Path, *more: Path) -> None:
    named = [config.database.password_file, config.store.credentials_file]
    named += [config.dashboard.certificate_file, config.dashboard.key_file]
    paths = [home.config, home.token, owner_file(home), *more]
    paths += [home.path / path for name in named if (path := _within(home, name))]
    for path in filter(Path.exists, paths):
        copy = target / path.relative_to(home.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)


def _copy_tree(source: Path, target: Path) -> None:
    """What is deleted meanwhile, such as a draft, is left out."""
    target.mkdir(parents=True, exist_ok=True)
    shutil.copymode(source, target)
    for entry in list(os.scandir(source)):
        with suppress(FileNotFoundError):
            if entry.is_dir():
                _copy_tree(Path(entry.path), target / entry.name)
            else:
                shutil.copy2(entry.path, target / entry.name)
