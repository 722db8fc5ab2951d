"""Orders builds, one for each piece of work however many ask, and says how far they have come."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from aiohttp import web
from msgspec import msgpack
from sqlalchemy import Connection, bindparam, select

from dsec.api import BuildInfo, BuildQuery, BuildRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.bulk import upsert
from dsec.dsecctld.db.database import AnyRow, Values, chunks
from dsec.dsecctld.db.tables import build_users, builds, imports, uploads
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.catalog import Build
from dsec.dsecctld.images.names import kind_of
from dsec.dsecctld.images.pins import key_of
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.output import stream_file
from dsec.errors import Conflict, NotFound
from dsec.spec import Stack
from dsec.stacks import Credentials, FromRegistry, Work
from dsec.store.threads import off_loop
from dsec.store.uploads import upload_key

_BUILT = select(builds.c.id, builds.c.work_key, builds.c.stack, builds.c.warning).where(
    builds.c.work_key.in_(bindparam("keys", expanding=True)), builds.c.stack.is_not(None)
)
_ADD_BUILD = builds.insert()
_ADD_USER = upsert(build_users, "build_id user_name project refusal", updated="refusal")
_IMPORT = "user_name build_id kind source created_at"
_SET_IMPORT = upsert(imports, f"name project owner {_IMPORT}", updated=_IMPORT)
_USE_UPLOAD = (
    uploads.update()
    .filter_by(user_name=bindparam("user"), project=bindparam("place"), digest=bindparam("upload"))
    .values(fresh_until=None)
)


def find_built(connection: Connection, keys: Collection[str]) -> dict[str, AnyRow]:
    return {
        row.work_key: row
        for chunk in chunks(keys)
        for row in connection.execute(_BUILT, {"keys": chunk})
    }


def stacks_of(built: Mapping[str, AnyRow]) -> dict[str, Stack]:
    return {key: msgpack.decode(row.stack, type=Stack) for key, row in built.items()}


@dataclass
class Ordering:
    """One request's builds. Hold the catalog's lock from the first `build` until `commit`."""

    ctl: Controller
    credentials: Mapping[str, Credentials] = field(default_factory=dict)
    # Fresh uploads that need not be kept for their own sake any more.
    used_uploads: set[tuple[Space, str]] = field(default_factory=set)
    _wanted: dict[str, Build] = field(default_factory=dict)
    _imports: list[Values] = field(default_factory=list)
    _followed: dict[int, Space] = field(default_factory=dict)

    def build(self, work: Work) -> Build:
        catalog, key = self.ctl.catalog, key_of(work)
        build = self._wanted.get(key) or catalog.builds.get(key)
        if build is None:
            catalog.last_build_id += 1
            build = Build(id=catalog.last_build_id, key=key, work=work)
        if isinstance(work, FromRegistry) and work.registry in self.credentials:
            build.credentials, build.had_login = self.credentials[work.registry], True
        self._wanted[key] = build
        return build

    def has(self, work: Work) -> bool:
        return key_of(work) in self._wanted

    def name_when_built(self, work: Work, space: Space, name: str, source: str) -> None:
        self._imports.append(
            {
                **space.key,
                "user_name": space.user,
                "name": name,
                "build_id": self.build(work).id,
                "kind": kind_of(work),
                "source": source,
                "created_at": time.time(),
            }
        )

    def follow(self, build_id: int, space: Space) -> None:
        """The user may ask about this build, and it runs even if no task waits for it."""
        self._followed[build_id] = space

    async def commit(self, also: Callable[[Connection], object] | None = None) -> None:
        catalog = self.ctl.catalog
        new = [build for key, build in self._wanted.items() if key not in catalog.builds]

        def write(connection: Connection) -> None:
            followed = [
                {
                    "build_id": id_,
                    "user_name": space.user,
                    "project": space.project,
                    "refusal": None,
                }
                for id_, space in self._followed.items()
            ]
            used = [
                {"user": space.user, "place": space.project, "upload": digest}
                for space, digest in self.used_uploads
            ]
            for statement, rows in (
                (_ADD_BUILD, list(map(_row, new))),
                (_ADD_USER, followed),
                (_SET_IMPORT, self._imports),
                (_USE_UPLOAD, used),
            ):
                for chunk in chunks(rows):
                    connection.execute(statement, chunk)
            if also:
                also(connection)

        if new or also or self._imports or self._followed or self.used_uploads:
            await self.ctl.database.write(write)
        for build in self._wanted.values():
            build.asked |= build.id in self._followed
        catalog.builds |= self._wanted
        catalog.enqueue([build for build in self._wanted.values() if build.may_start])


def _row(build: Build) -> Values:
    work = msgpack.encode(build.work)
    return {"id": build.id, "work_key": build.key, "work": work, "had_login": build.had_login}


async def show_build(ctl: Controller, caller: Caller, query: BuildQuery) -> BuildInfo:
    row = await _find(ctl, caller, query.build_id)

    def live() -> Build | None:
        build = ctl.catalog.builds.get(row.work_key)
        return build if build and build.id == query.build_id else None

    await ctl.catalog.watchers.wait(row.id, lambda: live() is None, query.wait_s)
    if build := live():
        return live_info(build)
    row = await _find(ctl, caller, query.build_id)
    error = row.error or row.refusal or ""
    return BuildInfo(
        build_id=row.id,
        state="failed" if error else "done",
        error=error,
        warning=row.warning or "",
    )


def live_info(build: Build) -> BuildInfo:
    progress = build.progress
    return BuildInfo(
        build_id=build.id,
        state="running" if build.node or build.result else "waiting",
        done_bytes=progress.done_bytes if progress else 0,
        total_bytes=progress.total_bytes if progress else 0,
    )


async def read_built_file(ctl: Controller, caller: Caller, request: BuildRef) -> web.StreamResponse:
    row = await _find(ctl, caller, request.build_id)
    if row.file is None:
        why = row.error or ("it made a stack" if row.ended_at else "it has not ended")
        raise Conflict(f"build {row.id} has no file: {why}")
    file = await off_loop(lambda: ctl.store.open(upload_key(row.file)))
    return stream_file(file, "application/octet-stream")


async def _find(ctl: Controller, caller: Caller, build_id: int) -> AnyRow:
    query = (
        select(*builds.c["id", "work_key", "ended_at", "error", "warning", "file"])
        .add_columns(build_users.c.project, build_users.c.refusal)
        .join(build_users, build_users.c.build_id == builds.c.id)
        .where(builds.c.id == build_id, build_users.c.user_name == caller.principal.user)
    )
    rows = await ctl.database.read(lambda connection: connection.execute(query).all())
    if not (rows := [row for row in rows if ctl.projects.role(caller.principal, row.project)]):
        raise NotFound(f"you have no build {build_id}")
    return max(rows, key=lambda row: bool(row.refusal))
