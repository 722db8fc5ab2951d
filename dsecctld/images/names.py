"""What a name may be, and which stack it stands for."""

import re
import time
from collections.abc import Collection
from difflib import get_close_matches

from sqlalchemy import Connection, Table, bindparam, select

from dsec.dsecctld.db.database import AnyRow, chunks
from dsec.dsecctld.db.tables import imports, names
from dsec.errors import InvalidRequest, NotFound
from dsec.spec import HOST_IMAGE
from dsec.stacks import FromArchive, FromFolder, Kind, Work

_MAX_CHARACTERS = 255
# Wide enough for a registry's reference, and for the ids that data sets give their rows.
_NAME = re.compile(r"(\w[\w.+-]*(:\d+)?/)?(\w[\w.+-]*/)*\w[\w.+-]*(:\w[\w.+-]*)?", re.ASCII)
# A suggestion is one of so many names on either side in order, since a user may have 100,000.
_NEIGHBOURS = 100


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
    """Finds rows of `names` or of `imports`: the user's own, else the newest that is shared."""

    def __init__(self, table: Table) -> None:
        query = table.select().where(table.c.name.in_(bindparam("names", expanding=True)))
        if table is names:
            query = query.where(
                names.c.expires_at.is_(None) | (names.c.expires_at > bindparam("now"))
            )
        self._query = query.where((table.c.user_name == bindparam("user")) | table.c.shared)

    def __call__(
        self, connection: Connection, user: str, wanted: Collection[str]
    ) -> dict[str, AnyRow]:
        rows = [
            row
            for chunk in chunks(wanted)
            for row in connection.execute(
                self._query, {"names": chunk, "user": user, "now": time.time()}
            )
        ]
        rows.sort(key=lambda row: (row.user_name == user, row.created_at))
        return {row.name: row for row in rows}


find_names, find_imports = _LookUp(names), _LookUp(imports)


def find_name(connection: Connection, user: str, name: str) -> AnyRow:
    if plain(name) == HOST_IMAGE:
        raise InvalidRequest(f"{HOST_IMAGE!r} is each node's own system folders, and has no layers")
    if row := find_names(connection, user, [plain(name)]).get(plain(name)):
        return row
    hint = (
        suggestion(connection, user, plain(name)) or "; dimage list and dsnap list show the names"
    )
    raise NotFound(f"nothing is named {name!r}{hint}")


def suggestion(connection: Connection, user: str, name: str) -> str:
    """For the end of an error. Empty unless the user has a name much like this one."""
    column, name = names.c.name, name[:_MAX_CHARACTERS]
    usable = select(column).where((names.c.user_name == user) | names.c.shared)
    usable = usable.where(names.c.expires_at.is_(None)).limit(_NEIGHBOURS)
    near = [
        *connection.scalars(usable.where(column < name).order_by(column.desc())),
        *connection.scalars(usable.where(column > name).order_by(column)),
    ]
    tagged = [each for each in near if each.rpartition(":")[0] == name]
    best = tagged[-1:] or get_close_matches(name, near, n=1, cutoff=0.75)
    return f"; did you mean {best[0]!r}?" if best else ""
