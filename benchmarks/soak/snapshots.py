"""Snapshots and forks on a base that stays, with their removal and the store's sweep."""

from benchmarks.soak.piece import MEMORY_MB, PASSING, Piece, sandbox_args, sha256sum
from dsec import api
from dsec.states import State
from dsec.units import KIB

BASE = "soak-base"
_BLOB_BYTES = 64 * KIB


async def pack_base(piece: Piece) -> bytes:
    """Returns the content of its file `base`."""
    async with await piece.client.run_container(sandbox_args()) as sandbox:
        await sandbox.write_file("base", data := piece.random.randbytes(_BLOB_BYTES))
        await sandbox.write_file("doomed", "")
        await sandbox.pack_diff(BASE)
    return data


async def lineage(base: bytes, piece: Piece) -> None:
    """A sandbox is packed and forked, and a task on that snapshot leaves a second one."""
    client, data, word = piece.client, piece.random.randbytes(_BLOB_BYTES), piece.word()
    first, second = f"{piece.name}:1", f"{piece.name}:2"
    look, seen = "cat base own | sha256sum; ls", f"{sha256sum(base + data)}base\nown\n"

    async with await client.run_container(sandbox_args(BASE)) as parent:
        await parent.write_file("own", data)
        await piece.expect(parent, "rm doomed")
        await parent.pack_diff(first)
        forks = await parent.fork(2)
    for fork in forks:
        async with fork:
            # The second must not see what the first has added.
            result = await fork.run_shell(f"{look}; : >added")
            piece.tally.check("snapshots", f"fork {fork.id}", seen, result.stdout)

    job = await client.submit(
        wrap=f"echo {word} >/root/word",
        image=first,
        snapshot=second,
        job_name=PASSING,
        mem=MEMORY_MB,
    )
    ends = [task.state async for task in job.results()]
    piece.tally.check("tasks", f"job {job.id}", [State.COMPLETED], ends)
    # The second lies on the first's layer, which the sweep must therefore keep.
    await _remove(piece, first)
    async with await client.run_container(sandbox_args(second)) as child:
        await _remove(piece, second)
        result = await child.run_shell(f"{look}; cat word")
        piece.tally.check("snapshots", second, f"{seen}word\n{word}\n", result.stdout)


async def _remove(piece: Piece, name: str) -> None:
    """As `dsnap rm` and `dimage gc` do."""
    await piece.controller.call(api.REMOVE, api.Removal(names=(name,), only_snapshots=True))
    await piece.controller.call(api.GC, api.Nothing())
    page = await piece.controller.call(api.IMAGES, api.ImageQuery())
    listed = {image.name for image in page.images} & {BASE, name}
    piece.tally.check("listings", f"the names after {name} went", {BASE}, listed)
