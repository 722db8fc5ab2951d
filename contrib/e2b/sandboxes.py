"""E2B's API: create, list, show, connect, set a timeout, pause, snapshot and kill."""

import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

import msgspec
from aiohttp import web

from dsec.contrib.e2b.guests import LABEL, NAME, Gateway, Guest
from dsec.contrib.e2b.leases import Lease
from dsec.contrib.e2b.wire import Message, read_unary, unsupported
from dsec.serving import json_response
from libdsec import DSecContainerRunArgs, InvalidRequest, LimitExceeded, Sandbox

# The latest that has no files' metadata, by which clients choose what they ask for.
_ENVD_VERSION = "0.5.7"
# As at E2B. The cluster holds this one itself, so nothing runs for ever if the gateway goes.
_LONGEST_LIFE_S = 86400
_DEFAULT_TIMEOUT_S = 300
_MAX_METADATA_BYTES = 64 * 1024
_PAGE_SANDBOXES = 100

Timeout = Annotated[int, msgspec.Meta(ge=0, le=_LONGEST_LIFE_S)]


class AutoResume(Message):
    enabled: bool = False


class NewSandbox(Message, forbid_unknown_fields=True):
    """An unknown field is refused, since it may ask for isolation."""

    template: str = msgspec.field(name="templateID")
    timeout: Timeout = _DEFAULT_TIMEOUT_S
    cpu_count: int = 2
    memory_mb: int = msgspec.field(default=1024, name="memoryMB")
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    internet: bool = msgspec.field(default=True, name="allow_internet_access")
    auto_pause: bool = False
    auto_resume: AutoResume | None = None
    paused_retention_seconds: int | None = None
    # Every sandbox is, whatever this says.
    secure: bool = True
    auto_pause_memory: bool = True
    network: Any = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class Change(Message):
    """Any request about one sandbox."""

    timeout: Timeout | None = None
    name: str | None = None
    memory: bool | None = None
    cpu_count: int | None = None
    memory_mb: int | None = msgspec.field(default=None, name="memoryMB")


async def create(gateway: Gateway, http: web.Request) -> web.Response:
    client = await gateway.client(_token(http))
    request = await read_unary(http, NewSandbox)
    _check(request)
    is_base, key = request.template == "base", http.headers.get("Idempotency-Key")
    args = DSecContainerRunArgs(
        container_image=gateway.base_image if is_base else request.template,
        workdir="/home/user" if is_base else None,
        cpu_cores_limit=request.cpu_count,
        memory_limit_mb=request.memory_mb,
        env=request.env_vars or {},
        network_rules=gateway.network if request.internet else {},
        name=NAME,
        labels={LABEL: secrets.token_hex(8)},
        time_limit=_LONGEST_LIFE_S,
        ttl_running_pause=0,
        ttl_running_stop=0,
        ttl_paused_stop=request.paused_retention_seconds,
    )
    sandbox = await client.run_container(args, key=f"e2b/{key}" if key else None)
    lease = Lease(
        sandbox_id=sandbox.id,
        mark=sandbox.labels[LABEL],
        template=request.template,
        metadata=request.metadata or {},
        cpu_count=request.cpu_count,
        memory_mb=request.memory_mb,
        timeout_s=request.timeout,
        auto_pause=request.auto_pause,
        auto_resume=bool(request.auto_resume and request.auto_resume.enabled),
        started_at=time.time(),
        ends_at=time.time() + request.timeout,
    )
    guest = gateway.adopt(client, sandbox, lease)
    assert guest
    return _opened(guest, http, 201)


def _check(request: NewSandbox) -> None:
    for name in ("network", "mcp", "iam", "volume_mounts"):
        if getattr(request, name):
            raise unsupported(f"the option {name}")
    if not request.auto_pause_memory:
        raise unsupported("a pause that drops memory")
    if len(msgspec.json.encode(request.metadata)) > _MAX_METADATA_BYTES:
        raise LimitExceeded(f"metadata may be {_MAX_METADATA_BYTES:,} bytes at most")


async def list_sandboxes(gateway: Gateway, http: web.Request) -> web.Response:
    guests, query = await gateway.owned_by(await gateway.client(_token(http))), http.query
    wanted = {
        unquote(key): unquote(text) for key, text in parse_qsl(query.get("metadata", ""), True)
    }
    states = ",".join(query.getall("state", ["running", "paused"])).split(",")
    direction = 1 if query.get("order") == "asc" else -1
    try:
        limit = max(int(query.get("limit", _PAGE_SANDBOXES)), 1)
        last = float(query.get("nextToken", "-inf"))
        after = query.get("startedAfter")
        since = datetime.fromisoformat(after).timestamp() if after else 0
    except ValueError as error:
        raise InvalidRequest(f"bad query: {error}") from None
    found = sorted(
        (
            lease
            for lease in (guest.lease for guest in guests)
            if wanted.items() <= lease.metadata.items()
            and _state(lease) in states
            and query.get("template", lease.template) == lease.template
            and lease.started_at >= since
            and lease.started_at * direction > last
        ),
        key=lambda lease: lease.started_at * direction,
    )
    response = json_response([_details(lease) for lease in found[:limit]])
    if len(found) > limit:
        response.headers["X-Next-Token"] = repr(found[limit - 1].started_at * direction)
    return response


async def show(gateway: Gateway, http: web.Request) -> web.Response:
    guest, _, _ = await _named(gateway, http)
    return json_response(_details(guest.lease))


async def connect(gateway: Gateway, http: web.Request) -> web.Response:
    guest, sandbox, request = await _named(gateway, http)
    if request.memory is False or request.cpu_count or request.memory_mb:
        raise unsupported("on_resume, to reboot or to resize")
    status = 201 if guest.lease.is_paused else 200
    timeout_s = _DEFAULT_TIMEOUT_S if request.timeout is None else request.timeout
    await gateway.resume(guest, sandbox, timeout_s)
    return _opened(guest, http, status)


async def set_timeout(gateway: Gateway, http: web.Request) -> web.Response:
    guest, _, request = await _named(gateway, http)
    if request.timeout is None:
        raise InvalidRequest("the request has no timeout")
    gateway.set_end(guest, time.time() + request.timeout)
    return web.Response(status=204)


async def pause(gateway: Gateway, http: web.Request) -> web.Response:
    guest, sandbox, request = await _named(gateway, http)
    if request.memory is False:
        raise unsupported("a pause that drops memory")
    if guest.lease.is_paused:
        return json_response({"code": 409, "message": f"sandbox {sandbox.id} is paused"}, 409)
    await gateway.pause(guest, sandbox)
    return web.Response(status=204)


async def snapshot(gateway: Gateway, http: web.Request) -> web.Response:
    _, sandbox, request = await _named(gateway, http)
    if request.memory:
        raise unsupported("a snapshot with memory")
    packed = await sandbox.pack_diff(request.name or f"e2b-{secrets.token_hex(8)}", keep_all=True)
    return json_response({"snapshotID": packed.name, "names": [packed.name]}, 201)


async def kill(gateway: Gateway, http: web.Request) -> web.Response:
    guest, sandbox, _ = await _named(gateway, http)
    await sandbox.stop()
    gateway.forget(guest)
    return web.Response(status=204)


async def health(gateway: Gateway, http: web.Request) -> web.Response:
    await gateway.check_lives(*await gateway.enter(http))
    return web.Response(status=204)


def _token(http: web.Request) -> str:
    return http.headers.get("X-API-Key", "")


async def _named(gateway: Gateway, http: web.Request) -> tuple[Guest, Sandbox, Change]:
    guest, sandbox = await gateway.find(_token(http), http.match_info["id"])
    await gateway.check_lives(guest, sandbox)
    return guest, sandbox, await read_unary(http, Change)


def _opened(guest: Guest, http: web.Request, status: int) -> web.Response:
    """Commands come back with the caller's own token, so the gateway never stores one."""
    return json_response(_details(guest.lease) | {"envdAccessToken": _token(http)}, status)


def _state(lease: Lease) -> str:
    return "paused" if lease.is_paused else "running"


def _details(lease: Lease) -> dict[str, object]:
    return {
        "sandboxID": lease.sandbox_id,
        "templateID": lease.template,
        "clientID": "dsec",
        "envdVersion": _ENVD_VERSION,
        "state": _state(lease),
        "metadata": lease.metadata,
        "startedAt": datetime.fromtimestamp(lease.started_at, UTC),
        "endAt": datetime.fromtimestamp(lease.ends_at, UTC),
        "cpuCount": lease.cpu_count,
        "memoryMB": lease.memory_mb,
        # Clients require these. The cluster decides them, and does not tell.
        "diskSizeMB": 0,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }
