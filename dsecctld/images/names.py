"""What a name may be, and which stack it stands for."""

import re
import time
from collections.abc import Collection
from difflib import get_close_matches

from sqlalchemy import Connection, Table, bindparam, select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import AnyRow, chunks
from dsec.dsecctld.db.tables import imports, names
from dsec.dsecctld.identity import Caller, check_still_valid
from dsec.dsecctld.images.spaces import Space, usable
from dsec.errors import Conflict, InvalidRequest, NotFound
from dsec.spec import DEFAULT_PROJECT, HOST_IMAGE
from dsec.stacks import FromArchive, FromFolder, Kind, Work

_MAX_CHARACTERS = 255
# Wide enough for a registry's reference, and for the ids that data sets give their rows.
_NAME = re.compile(r"(\w[\w.+-]*(:\d+)?/)?(\w[\w.+-]*/)*\w[\w.+-]*(:\w[\w.+-]*)?", re.ASCII)
# A suggestion is one of so many names on either side in order, since a user may have 100,000.
_NEIGHBOURS = 100


def space_of(ctl: Controller, caller: Caller, project: str | None) -> Space:
    """Before a write, ask with the catalog's lock held: no project is removed meanwhile."""
    check_still_valid(ctl.tokens, caller)
    return Space(ctl.projects.choose(caller.principal, project), caller.principal.user)


def plain(name: str) -> str:
    """The spelling under which a name is kept."""
    return name.removeprefix("docker://").removesuffix(":latest")


def vet_name(name: str) -> str:
    """For a name that is to be given."""
    if len(name) > _MAX_CHARACTERS or not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name[:_MAX_CHARACTERS]!r} can't be a name: write NAME or NAME:TAG, in at most"
            f" {_MAX_CHARACTERS} letters, digits and . _ + - /"
        )
    if plain(name) == HOST_IMAGE:
        raise InvalidRequest(f"{HOST_IMAGE!r} is the built-in image; choose another name")
    return plain(name)


def kind_of(work: Work) -> Kind:
    if isinstance(work, FromFolder):
        return "toolkit" if work.at == "/" else "workspace"
    return "image"


def upload_of(work: Work) -> str | None:
    return work.upload if isinstance(work, FromArchive | FromFolder) else None


class _LookUp:
    """Finds rows of `names` or of `imports`: the space's own, else the public one."""

    def __init__(self, table: Table) -> None:
        query = table.select().where(table.c.name.in_(bindparam("names", expanding=True)))
        if table is names:
            query = query.where(
                names.c.expires_at.is_(None) | (names.c.expires_at > bindparam("now"))
            )
        self._query = query.where(usable(table))

    def __call__(
        self, connection: Connection, space: Space, wanted: Collection[str]
    ) -> dict[str, AnyRow]:
        rows = [
            row
            for chunk in chunks(wanted)
            for row in connection.execute(
                self._query, {"names": chunk, "now": time.time(), **space.key}
            )
        ]
        rows.sort(key=lambda row: not Space.of_row(row).public)
        return {row.name: row for row in rows}


find_names, find_imports = _LookUp(names), _LookUp(imports)


def find_name(connection: Connection, space: Space, name: str) -> AnyRow:
    if plain(name) == HOST_IMAGE:
        raise InvalidRequest(f"{HOST_IMAGE!r} is each node's own system folders, and has no layers")
    if row := find_names(connection, space, [plain(name)]).get(plain(name)):
        return row
    listings = f"; dimage list{flag_for(space)} and dsnap list{flag_for(space)} show the names"
    hint = suggestion(connection, space, plain(name)) or listings
    raise NotFound(f"nothing is named {name!r}{place(space)}{hint}")


def flag_for(space: Space) -> str:
    """For a command that an error suggests."""
    return "" if space.project == DEFAULT_PROJECT else f" -A {space.project}"


def place(space: Space) -> str:
    """For an error."""
    return "" if space.project == DEFAULT_PROJECT else f" in the project {space.project}"


def check_not_shared(connection: Connection, space: Space, wanted: Collection[str]) -> None:
    """For snapshots' names. Others count on one that was shared, so a slip must not take it."""
    for name, row in find_names(connection, space, wanted).items():
        if row.shared_from:
            how = f"was shared from {row.shared_from}"
        elif Space.of_row(row) == space._replace(public=True):
            how = "is shared with everyone"
        else:
            continue
        raise Conflict(
            f"the name {name!r} {how}; give the snapshot another, or first remove that one"
            f" with `dimage rm -A {space.project} {name}`"
        )


def suggestion(connection: Connection, space: Space, name: str) -> str:
    """For the end of an error. Empty unless the space has a name much like this one."""
    column, name = names.c.name, name[:_MAX_CHARACTERS]
    known = select(column).where(usable(names), names.c.expires_at.is_(None)).limit(_NEIGHBOURS)
    near = [
        *connection.scalars(known.where(column < name).order_by(column.desc()), space.key),
        *connection.scalars(known.where(column > name).order_by(column), space.key),
    ]
    tagged = [each for each in near if each.rpartition(":")[0] == name]
    best = tagged[-1:] or get_close_matches(name, near, n=1, cutoff=0.75)
    return f"; did you mean {best[0]!r}?" if best else ""
