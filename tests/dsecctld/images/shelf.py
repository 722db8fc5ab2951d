"""Real layers and uploads in a rig's store, a node that builds them, and a registry of tags."""

import asyncio
import json
import os
import random
from collections import Counter

import msgspec
from aiohttp import web

from dsec import api, link
from dsec.spec import Row, Stack
from dsec.stacks import FromArchive, FromFolder, Packed
from dsec.store.folder import FolderStore
from dsec.store.keys import digest_of
from dsec.store.layers import LayerStore
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.wire import decode_reply
from tests.support.stores import whole_image


def layers(rig):
    return LayerStore(FolderStore(rig.home.store))


def put_layer(rig, seed):
    return layers(rig).put(b"metadata".ljust(4096), [random.Random(seed).randbytes(8192)])


def is_whole(rig, layer):
    return bool(whole_image(layers(rig), layer))


def age(rig):
    """The store's clock ticks too coarsely to tell what was just written from what is to come."""
    for path in rig.home.store.rglob("*"):
        then_ns = path.stat().st_mtime_ns - 20_000_000
        os.utime(path, ns=(then_ns, then_ns))


async def gc(rig):
    age(rig)
    return await rig.call(api.GC)


def row(**fields):
    return Row(data=msgspec.Raw(b"{}"), **fields)


async def upload(rig, content, token="", digest=None):
    digest = digest or digest_of(content)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = "http://controller" + api.UPLOAD.path.format(digest=digest)
    async with rig.session.put(url, data=content, headers=headers) as response:
        decode_reply(
            Endpoint(rig.home.url, token), api.UPLOAD, response.status, await response.read()
        )
    return digest


async def start_import(rig, name, content=None, at=None, token=""):
    digest = await upload(rig, content or name.encode(), token)
    source = FromFolder(upload=digest, at=at) if at else FromArchive(upload=digest)
    return (await rig.call(api.IMPORT, name=name, source=source, token=token)).build_id


async def build(rig, node, order=None, depth=1, **fields):
    """Answers the next order to build."""
    order = order or await node.expect(link.Build)
    stack = Stack(layers=(put_layer(rig, repr(order.work)),) * depth, **fields)
    await node.send(link.Built(build_id=order.build_id, stack=stack))
    return stack


async def ended(rig, build_id, token=""):
    return await rig.call(api.BUILD, build_id=build_id, wait_s=20, token=token)


async def imported(rig, node, name, content=None, at=None, token="", **fields):
    """Returns its layer."""
    build_id = await start_import(rig, name, content, at, token)
    stack = await build(rig, node, **fields)
    assert (await ended(rig, build_id, token)).state == "done"
    return stack.layers[0]


async def pack(rig, node, order=None, below=(), **fields):
    """Answers the next order to snapshot, and returns the new layer."""
    order = order or await node.expect(link.Snapshot)
    layer = put_layer(rig, order.snapshot_id)
    packed = Packed(stack=Stack(layers=(*below, layer), on_host=not below), **fields)
    await node.send(link.Snapshotted(snapshot_id=order.snapshot_id, packed=packed))
    return layer


async def names(rig, token="", **fields):
    return [image.name for image in (await rig.call(api.IMAGES, token=token, **fields)).images]


class Registry:
    """Has every tag but `missing`. The repository `private` needs a login."""

    def __init__(self):
        self.asked = Counter()
        self.version = 1
        self.busy = self.most_busy = 0
        self.open = asyncio.Event()
        self.open.set()

    async def manifest(self, request):
        name, tag = request.match_info["name"], request.match_info["tag"]
        if name == "private" and "Authorization" not in request.headers:
            return web.Response(status=401, headers={"WWW-Authenticate": "Basic"})
        self.asked[f"{name}:{tag}"] += 1
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        await self.open.wait()
        self.busy -= 1
        if tag == "missing":
            return web.Response(status=404)
        config = {"digest": digest_of(f"{tag} {self.version}".encode()), "size": 1}
        return web.Response(body=json.dumps({"schemaVersion": 2, "config": config}).encode())
