"""Pins the stacks that a request names: to layers, or to the sources to build them from."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, select

from dsec.config import Limits
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import name_row
from dsec.dsecctld.db.database import AnyRow, chunks
from dsec.dsecctld.db.tables import builds
from dsec.dsecctld.images.builds import Ordering, find_built, stacks_of
from dsec.dsecctld.images.names import find_imports, find_names, flag_for, place, plain, suggestion
from dsec.dsecctld.images.pins import HOST_NAMES, HOST_STACK, Part, Pin, key_of
from dsec.dsecctld.images.references import resolve_all
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.storage import Storage, measuring
from dsec.dsecctld.images.uploads import find_uploads, no_such_upload
from dsec.errors import DSecError, InvalidRequest, LimitExceeded, NotFound, from_code
from dsec.spec import HOST_IMAGE, Stack
from dsec.stacks import (
    FOLDER_PREFIX,
    SNAPSHOT_PREFIX,
    WORKSPACE_FOLDER,
    AnySource,
    Credentials,
    FromFolder,
    FromRegistry,
    Kind,
    StackNames,
)

# So few stacks are looked up on the spot. See `Database.read`.
_BRIEF_STACKS = 4
# Of one request. Each takes a search.
_MAX_SUGGESTIONS = 4

_decode_source = msgpack.Decoder(AnySource).decode
_Resolved = dict[str, FromRegistry | DSecError]


class _Use(NamedTuple):
    role: Kind
    name: str


@dataclass
class _Pinned:
    """One for each stack that was asked for."""

    pins: dict[StackNames, Pin | DSecError] = field(default_factory=dict)
    # Images that only a registry can know. While there are any, `pins` is not filled in.
    unresolved: set[str] = field(default_factory=set)
    # References that this request is the first to use, each with its stack if that is built.
    first_uses: dict[str, tuple[FromRegistry, Stack | None]] = field(default_factory=dict)
    fresh_uploads: set[str] = field(default_factory=set)


@asynccontextmanager
async def pinning(
    ctl: Controller,
    user: str,
    wanted: Mapping[str, Collection[StackNames]],
    credentials: Mapping[str, Credentials],
    *,
    test_only: bool = False,
) -> AsyncIterator[dict[str, dict[StackNames, Pin | DSecError]]]:
    """By project. Builds are ordered. Queue the job, and call `admit`, before the block ends."""
    if all(names == HOST_NAMES for stacks in wanted.values() for names in stacks):
        yield {project: {HOST_NAMES: Pin()} for project in wanted}
        return
    resolved: _Resolved = {}

    async def find() -> dict[Space, _Pinned]:
        found, storage = {}, Storage(ctl)
        for project, stacks in wanted.items():
            space = Space(project, user)
            read = partial(_pin, space, stacks, resolved, ctl.config.limits, storage)
            brief = len(stacks) <= _BRIEF_STACKS and not (resolved and storage.quotas(project))
            found[space] = await ctl.database.read(read, brief=brief)
        return found

    while True:
        async with ctl.catalog.lock:
            found = await measuring(ctl, find)
            unresolved = {name for pinned in found.values() for name in pinned.unresolved}
            if not unresolved:
                if not test_only:
                    await _order(Ordering(ctl, credentials), found)
                yield {space.project: pinned.pins for space, pinned in found.items()}
                return
        resolved |= await resolve_all(ctl, unresolved, credentials)


async def _order(ordering: Ordering, found: dict[Space, _Pinned]) -> None:
    ctl, named = ordering.ctl, []
    for space, pinned in found.items():
        if space.project not in ctl.projects.by_name:
            continue  # It was removed meanwhile, so its job will be refused.
        ordering.used_uploads.update((space, digest) for digest in pinned.fresh_uploads)
        for pin in pinned.pins.values():
            for source in pin.unbuilt.values() if isinstance(pin, Pin) else ():
                ordering.build(source)
        # These names are not public: an admin's login may have opened the image.
        for name, (source, stack) in pinned.first_uses.items():
            if stack:
                named.append(name_row(space, name, "image", name, stack))
            elif ordering.has(source):
                ordering.name_when_built(source, space, name, name)

    def give(storage: Storage, connection: Connection) -> None:
        for row in named:
            storage.give(connection, row)  # The job needs no name, so it runs even if refused.

    async def commit() -> None:
        coming = (stack for pinned in found.values() for _, stack in pinned.first_uses.values())
        await ordering.commit(partial(give, Storage(ctl, coming)) if named else None)

    await measuring(ctl, commit)


def _uses(names: StackNames) -> list[_Use]:
    uses = [_Use("image", plain(names.image))]
    if names.workspace is not None:
        uses.append(_Use("workspace", plain(names.workspace)))
    return uses + [_Use("toolkit", plain(toolkit)) for toolkit in names.toolkits]


def _pin(
    space: Space,
    wanted: Collection[StackNames],
    resolved: _Resolved,
    limits: Limits,
    storage: Storage,
    connection: Connection,
) -> _Pinned:
    pinned = _Pinned()
    parts = _find_parts(connection, space, {u for n in wanted for u in _uses(n)}, resolved, pinned)
    if pinned.unresolved:
        return pinned
    if pinned.first_uses and (full := storage.refusal(connection, space.project, "an image", None)):
        parts |= {use: full for use in parts if use.name in pinned.first_uses}
        pinned.first_uses.clear()
    keys = {
        key_of(part.source) for part in parts.values() if isinstance(part, Part) and part.source
    }
    built = stacks_of(find_built(connection, keys))
    for name, (source, _) in pinned.first_uses.items():
        pinned.first_uses[name] = source, built.get(key_of(source))
    for names in wanted:
        found = [parts[use] for use in _uses(names)]
        if errors := [part for part in found if isinstance(part, DSecError)]:
            pinned.pins[names] = errors[0]
            continue
        sound = tuple(part for part in found if isinstance(part, Part))
        pin = Pin(parts=sound, has_workspace=names.workspace is not None).with_built(built, limits)
        pinned.pins[names] = LimitExceeded(pin.error) if pin.error else pin
    return pinned


def _find_parts(
    connection: Connection, space: Space, uses: set[_Use], resolved: _Resolved, pinned: _Pinned
) -> dict[_Use, Part | DSecError]:
    texts = {use.name for use in uses} - {HOST_IMAGE}
    folders = {text for text in texts if text.startswith(FOLDER_PREFIX)}
    sent = find_uploads(connection, space, [text.removeprefix(FOLDER_PREFIX) for text in folders])
    pinned.fresh_uploads = {digest for digest, is_fresh in sent.items() if is_fresh}
    named = find_names(connection, space, texts - folders)
    coming = _being_imported(connection, space, texts - folders - named.keys())

    searches = count()

    def hint(name: str) -> str:
        return suggestion(connection, space, name) if next(searches) < _MAX_SUGGESTIONS else ""

    def find(role: Kind, name: str) -> Part | DSecError:
        if name in named:
            return _named_part(role, named[name])
        if name in coming:
            return Part(name=name, source=coming[name])
        if name in folders:
            if (digest := name.removeprefix(FOLDER_PREFIX)) not in sent:
                return no_such_upload(digest)
            at = WORKSPACE_FOLDER if role == "workspace" else "/"
            return Part(name=f"the {role} folder", source=FromFolder(upload=digest, at=at))
        if name.startswith(SNAPSHOT_PREFIX):
            return NotFound(f"you have no snapshot {name}; one without a name lasts only an hour")
        if role != "image":
            return NotFound(
                f"there is no {role} {name!r}{place(space)}"
                f"{hint(name) or f'; dimage list{flag_for(space)} shows the names'}"
            )
        if name == HOST_IMAGE:
            return Part(name=name, stack=HOST_STACK)
        answer = resolved.get(name)
        if isinstance(answer, FromRegistry):
            pinned.first_uses[name] = answer, None
            return Part(name=name, source=answer)
        if answer is None:
            pinned.unresolved.add(name)
            return NotFound(name)
        where = place(space) or " here"
        return from_code(
            answer.code, f"there is no image {name!r}{where}, and {answer}{hint(name)}"
        )

    return {use: find(*use) for use in uses}


def _named_part(role: Kind, row: AnyRow) -> Part | DSecError:
    stack = msgpack.decode(row.stack, type=Stack)
    if role == "image" and row.task and row.kind != "image":
        return InvalidRequest(
            f"the snapshot {row.name!r} is changes alone, and no image; use it as a {row.kind}"
        )
    if role != "image" and stack.on_host:
        return InvalidRequest(
            f"the snapshot {row.name!r} includes the host image, so it can't be a {role};"
            f" use it as the image, or pack it with --as {role}"
        )
    return Part(name=row.name, stack=replace(stack, image=row.name))


def _being_imported(connection: Connection, space: Space, texts: set[str]) -> dict[str, AnySource]:
    rows = find_imports(connection, space, texts)
    query = select(builds.c.id, builds.c.work)
    works = {
        build_id: _decode_source(work)
        for ids in chunks({row.build_id for row in rows.values()})
        for build_id, work in connection.execute(query.where(builds.c.id.in_(ids)))
    }
    return {name: works[row.build_id] for name, row in rows.items()}
