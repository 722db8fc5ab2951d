"""The builds that users ask for by themselves: imports, exports and diffs."""

from contextlib import suppress
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection

from dsec.api import BuildInfo, Comparison, ImageRef, Import
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes, name_row
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.builds import Ordering, find_built, live_info, stacks_of
from dsec.dsecctld.images.names import find_name, kind_of, plain, space_of, upload_of, vet_name
from dsec.dsecctld.images.pins import key_of
from dsec.dsecctld.images.references import resolve_all
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.storage import Storage, check_room, measuring
from dsec.dsecctld.images.uploads import find_uploads, no_such_upload
from dsec.errors import DSecError, InvalidRequest, Unavailable
from dsec.spec import DEFAULT_PROJECT, HOST_IMAGE, Stack
from dsec.stacks import SNAPSHOT_PREFIX, AnySource, Diff, Export, FromFolder, Work
from dsec.store.layers import LayerStore
from dsec.store.threads import off_loop

_CHECK_S = 5


async def import_image(
    ctl: Controller, caller: Caller, request: Import, receipt: Receipt
) -> BuildInfo:
    project, name = space_of(ctl, caller, request.project).project, vet_name(request.name)
    source, origin = await _source(ctl, request)
    async with ctl.catalog.lock:
        space = space_of(ctl, caller, project)
        space = space._replace(public=project == DEFAULT_PROJECT and caller.principal.is_admin)
        ordering = Ordering(ctl, request.credentials)
        if digest := upload_of(source):
            if not await ctl.database.read(lambda c: find_uploads(c, space, [digest]), brief=True):
                raise no_such_upload(digest)
            ordering.used_uploads.add((space, digest))
        key = key_of(source)
        built = await ctl.database.read(partial(find_built, keys=[key]), brief=True)
        if not (built and await _seems_whole(ctl, stacks_of(built)[key])):
            if not digest:  # An upload has been let in already.
                await check_room(ctl, project, repr(name))
            ordering.name_when_built(source, space, name, origin)
            return await _follow(ordering, space, source, receipt)
        reply = BuildInfo(build_id=built[key].id, state="done", warning=built[key].warning or "")
        row = name_row(space, name, kind_of(source), origin, stacks_of(built)[key])
        refusal = None

        # It commits even so, or the upload would take up room for another hour.
        def write(storage: Storage, connection: Connection) -> None:
            nonlocal refusal
            if not (refusal := storage.give(connection, row)):
                Changes(receipts=receipt(reply)).write(connection)

        ordering.follow(reply.build_id, space)
        await measuring(ctl, lambda: ordering.commit(partial(write, Storage(ctl))))
        if refusal:
            raise refusal
        return reply


async def _seems_whole(ctl: Controller, stack: Stack) -> bool:
    """If not, building it again mends the store."""
    store = LayerStore(ctl.store)
    # A check that outlasts the timeout is left to the build, which holds no lock.
    with suppress(Unavailable):
        return await off_loop(lambda: all(map(store.seems_whole, stack.layers)), _CHECK_S)
    return False


async def _source(ctl: Controller, request: Import) -> tuple[AnySource, str]:
    """With what listings say of it."""
    source = request.source
    if isinstance(source, FromFolder):
        steps = [step for step in source.at.split("/") if step not in ("", ".")]
        if ".." in steps:
            raise InvalidRequest(f"{source.at!r} has .. in it; give the folder's place without")
        return replace(source, at="/" + "/".join(steps)), "folder"
    if not isinstance(source, str):
        return source, "archive"
    [answer] = (await resolve_all(ctl, [source], request.credentials)).values()
    if isinstance(answer, DSecError):
        raise answer
    return answer, source.removeprefix("docker://")


async def diff(ctl: Controller, caller: Caller, request: Comparison, receipt: Receipt) -> BuildInfo:
    async with ctl.catalog.lock:
        space = space_of(ctl, caller, request.project)
        stack = await _stack(ctl, space, request.name)
        before = stack.layers[:-1]
        if request.base:
            on_host = plain(request.base) == HOST_IMAGE
            before = () if on_host else (await _stack(ctl, space, request.base)).layers
        work = Diff(before=before, after=stack.layers, on_host=stack.on_host)
        return await _follow(Ordering(ctl), space, work, receipt)


async def export(ctl: Controller, caller: Caller, request: ImageRef, receipt: Receipt) -> BuildInfo:
    async with ctl.catalog.lock:
        space = space_of(ctl, caller, request.project)
        stack = await _stack(ctl, space, request.name)
        if stack.on_host:
            raise InvalidRequest(
                f"{request.name!r} lies on the host image, which is each node's own and can't be"
                " exported; start from an imported image, or pack it with --as toolkit"
            )
        tag = "latest" if request.name.startswith(SNAPSHOT_PREFIX) else plain(request.name)
        return await _follow(Ordering(ctl), space, Export(stack=stack, tag=tag), receipt)


async def _stack(ctl: Controller, space: Space, name: str) -> Stack:
    row = await ctl.database.read(lambda c: find_name(c, space, name), brief=True)
    return msgpack.decode(row.stack, type=Stack)


async def _follow(ordering: Ordering, space: Space, work: Work, receipt: Receipt) -> BuildInfo:
    reply = live_info(ordering.build(work))
    ordering.follow(reply.build_id, space)
    await ordering.commit(Changes(receipts=receipt(reply)).write)
    return reply
