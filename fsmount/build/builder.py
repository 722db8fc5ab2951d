"""Carries out one request."""

from collections.abc import Callable
from functools import reduce
from itertools import takewhile

import msgspec

from dsec.errors import StorageFailed
from dsec.fsmount.build.archive import import_archive, import_folder
from dsec.fsmount.build.export import export
from dsec.fsmount.build.requests import Done, Progress, Request
from dsec.fsmount.build.workshop import Workshop
from dsec.fsmount.trees.changes import changes
from dsec.fsmount.trees.merge import lay_over
from dsec.fsmount.trees.model import show_path
from dsec.fsmount.trees.stored import read_stack, read_tree
from dsec.home import Home
from dsec.spec import Stack
from dsec.stacks import AnySource, Change, Diff, Export, FromArchive, FromFolder
from dsec.store.layers import LayerStore
from dsec.store.opening import open_store
from dsec.store.uploads import put_upload


def build(request: Request, report: Callable[[Progress], None] = lambda _: None) -> Done:
    """It blocks, and raises a `DSecError` that names the cause."""
    store, work = LayerStore(open_store(Home(request.home), request.store)), request.work
    shop = Workshop(store, request, report)
    try:
        if not isinstance(work, Diff | Export):
            return Done(stack=_import(shop, work, request), warnings=tuple(shop.warnings))
        with shop.scratch_file() as file:
            if isinstance(work, Diff):
                file.write(msgspec.json.encode(_diff(store, work)))
            else:
                export(store, work.stack, work.tag, file)
            return Done(file=put_upload(store.objects, file))
    except OSError as error:
        raise StorageFailed(f"the builder can't use its files: {error.strerror}") from error


def _diff(store: LayerStore, work: Diff) -> list[Change]:
    pairs = zip(work.before, work.after, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    below = read_stack(store, work.before[:shared], work.on_host)
    before, after = (
        reduce(lay_over, (read_tree(store, layer) for layer in layers[shared:]), below)
        for layers in (work.before, work.after)
    )
    return [Change(change=kind, path=show_path(path)) for kind, path in changes(before, after)]


def _import(shop: Workshop, source: AnySource, request: Request) -> Stack:
    if isinstance(source, FromFolder):
        return import_folder(shop, source)
    if isinstance(source, FromArchive):
        return import_archive(shop, source)
    # aiohttp takes longer to load than a workspace takes to build.
    from dsec.fsmount.build.pull import pull

    return pull(shop, source, request.credentials, request.registry)
