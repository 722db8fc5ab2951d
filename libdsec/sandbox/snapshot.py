"""Packs a running sandbox, and starts others from it."""

from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec

from dsec import api
from dsec.errors import DSecError, InvalidRequest
from dsec.stacks import Kind, Packing
from libdsec import checks
from libdsec.sandbox.channel import Channel


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Its `name` works as an image, a workspace or a toolkit, as `kind` says."""

    name: str
    kind: Kind
    # Of the layer with the changes.
    size_bytes: int
    # The first of the paths that were left out, each with the reason.
    dropped: dict[str, str]
    dropped_count: int


async def pack(
    channel: Channel, name: str, kind: Kind, exclude: str | Iterable[str], keep_all: bool
) -> Snapshot:
    if kind not in ("image", "workspace", "toolkit"):
        raise InvalidRequest(f"kind must be 'image', 'workspace' or 'toolkit', not {kind!r}")
    globs = exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    packing = Packing(
        kind=kind,
        exclude=tuple(checks.word("exclude", glob) for glob in globs),
        keep_all=checks.switch("keep_all", keep_all),
    )
    info = await _ask(channel, checks.word("name", name), packing)
    return Snapshot(info.name, info.kind, info.size_bytes, info.dropped.paths, info.dropped.count)


async def fork(channel: Channel, count: int, timeout_s: float | None) -> list[api.SandboxInfo]:
    """All of them in order, or none."""
    if not count:
        return []
    spec = (await _ask(channel, "", Packing(keep_all=True))).spec
    assert spec is not None
    connections, started = channel.connections(), {}
    wanted = [(msgspec.json.encode(spec), "")] * count
    try:
        async with aclosing(connections.creator.create_array(wanted, timeout_s)) as forks:
            async for place, info in forks:
                started[place] = info
    except BaseException:
        with suppress(DSecError):  # If the controller is away, the idle timeout ends them.
            await connections.tasks.stop(*((info.job_id, info.index) for info in started.values()))
        raise
    return [started[place] for place in range(count)]


async def _ask(channel: Channel, name: str, packing: Packing) -> api.SnapshotInfo:
    job_id, index = channel.task
    request = api.SnapshotRequest(job_id=job_id, index=index, name=name, packing=packing)
    return await channel.connections().controller.call(api.SNAPSHOT, request)
