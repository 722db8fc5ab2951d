"""The link to a node, from its `Hello` until it drops. Reports become the scheduler's events."""

import asyncio
import logging
import re
import time
from contextlib import suppress

import msgspec
from aiohttp import WSMsgType, web
from msgspec.structs import replace

from dsec import link
from dsec.dsecctld.burst import offers
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.dispatch import dispatch, send
from dsec.dsecctld.identity import Identity
from dsec.dsecctld.images import building, snapshots
from dsec.dsecctld.peers import Outbox, Peer, ticket_key
from dsec.dsecctld.tickets import tell_nodes
from dsec.errors import StorageFailed
from dsec.host_credentials import address_of
from dsec.scheduler import attempts, nodes, pauses
from dsec.scheduler.decisions import Decision, Forget
from dsec.states import State
from dsec.tls import is_loopback

_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
_NODE_URL = re.compile(r"https://([\w.-]{1,253}|\[[\da-fA-F:.]{2,45}\]):\d{1,5}", re.ASCII)
# A daemon that has just died may not yet have been seen to hang up.
_HANG_UP_S = 1
_MAX_HEARTBEAT_S = 2

_decode_reports = msgspec.msgpack.Decoder(list[link.Report]).decode
log = logging.getLogger(__name__)


class _Versioned(msgspec.Struct):
    """All that the `Hello` of any release is sure to have."""

    version: int


class _Rejection(Exception):
    pass


async def serve_link(
    ctl: Controller, identity: Identity | None, http: web.Request
) -> web.StreamResponse:
    socket = web.WebSocketResponse(
        compress=False, max_msg_size=link.MAX_NODE_FRAME_BYTES, timeout=_HANG_UP_S
    )
    await socket.prepare(http)
    with suppress(ConnectionError, TimeoutError):
        try:
            hello = await _read_hello(ctl, socket)
            if identity:
                hello = as_enrolled(identity, hello, is_far=_is_from_another_host(http))
            await _wait_for_name(ctl, hello)
            await _converse(ctl, socket, identity, hello)
        except _Rejection as rejection:
            log.warning("a node was rejected: %s", rejection)
            await send(ctl, socket, [link.Rejected(reason=str(rejection))])
    return socket


async def _read_hello(ctl: Controller, socket: web.WebSocketResponse) -> link.Hello:
    message = await socket.receive(ctl.config.controller.node_timeout_s)
    if message.type is not WSMsgType.BINARY:
        raise ConnectionResetError
    try:
        version = msgspec.msgpack.decode(message.data, type=_Versioned).version
        if version != link.VERSION:
            raise _Rejection(
                f"the node speaks version {version} of the link, and the controller {link.VERSION}"
            )
        hello = msgspec.msgpack.decode(message.data, type=link.Hello)
    except msgspec.DecodeError as error:
        raise _Rejection(f"the link must open with a Hello: {error}") from None
    if not _NODE_NAME.fullmatch(hello.name):
        raise _Rejection(f"{hello.name!r} is no name for a node; use letters, digits, . _ and -")
    return hello


def _is_from_another_host(http: web.Request) -> bool:
    here, there = ((http.get_extra_info(end) or [""])[0] for end in ("sockname", "peername"))
    return here != there and not is_loopback(there)


def as_enrolled(identity: Identity, hello: link.Hello, *, is_far: bool) -> link.Hello:
    """It can't send clients to a socket of the controller's host, or to another node."""
    if hello.name != identity.name:
        raise _Rejection(f"the credentials of node {identity.name} are not those of {hello.name}")
    url, host = hello.tcp_url.partition("#")[0], ""
    with suppress(ValueError):
        host = address_of(url)[0] if _NODE_URL.fullmatch(url) else ""
    if not host:
        raise _Rejection(f"node {identity.name} serves at {url!r}, and not at https://HOST:PORT")
    if is_far and is_loopback(host):
        raise _Rejection(
            f"node {identity.name} serves at {url}, where no other host reaches its sandboxes; set"
            ' `listen = "0.0.0.0:6818"` under [node], or give it --listen'
        )
    return replace(hello, unix_url="", tcp_url=f"{url}#{identity.fingerprint}")


def _holder(ctl: Controller, hello: link.Hello) -> Peer | None:
    """The node of this name, if another daemon was the last to be it."""
    peer = ctl.peers.get(hello.name)
    last = peer.hello if peer else None
    return peer if last and (last.incarnation, last.pid) != (hello.incarnation, hello.pid) else None


async def _wait_for_name(ctl: Controller, hello: link.Hello) -> None:
    if (peer := _holder(ctl, hello)) and peer.outbox:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HANG_UP_S):
                await peer.outbox.closed.wait()


def _check_no_rival(ctl: Controller, hello: link.Hello) -> None:
    """The daemon that has a name keeps it. One that was turned away waits until that is lost."""
    if peer := _holder(ctl, hello):
        daemon = hello.incarnation, hello.pid
        if peer.outbox and not peer.outbox.closed.is_set() and daemon not in peer.rivals:
            peer.rivals.append(daemon)
        if daemon in peer.rivals:
            raise _Rejection(f"another daemon is already node {hello.name}; give each its own name")


async def _converse(
    ctl: Controller, socket: web.WebSocketResponse, identity: Identity | None, hello: link.Hello
) -> None:
    name, outbox = hello.name, Outbox()
    async with ctl.ending:
        if identity and identity.fingerprint not in ctl.tokens.enrolled:
            raise ConnectionResetError  # It was revoked while it opened the link.
        _check_no_rival(ctl, hello)
        _join(ctl, hello, outbox)
    try:
        async with asyncio.TaskGroup() as group:
            sides = [
                group.create_task(dispatch(ctl, name, outbox, socket)),
                group.create_task(_listen(ctl, name, outbox, socket)),
            ]
            await outbox.closed.wait()
            for side in sides:
                side.cancel()
    except* (ConnectionError, TimeoutError, StorageFailed, msgspec.DecodeError) as errors:
        log.warning("the link to node %s failed: %r", name, errors.exceptions[0])
    finally:
        if ctl.peers[name].outbox is outbox:
            log.info("node %s has disconnected", name)
            hang_up(ctl.peers[name])
            nodes.on_disconnected(ctl.cluster, name)
            ctl.journal.record()


def hang_up(peer: Peer) -> None:
    if peer.outbox:
        peer.outbox.close()
        peer.outbox = None
        peer.caught_up.clear()


def _join(ctl: Controller, hello: link.Hello, outbox: Outbox) -> None:
    name, timeout_s = hello.name, ctl.config.controller.node_timeout_s
    log.info("node %s has joined, with %d attempts", name, len(hello.attempts))
    hello = replace(hello, offer=offers.as_member(ctl.config, name, hello.offer))
    peer = ctl.peers.setdefault(name, Peer())
    hang_up(peer)
    peer.hello, peer.outbox, peer.silent_rounds = replace(hello, attempts=()), outbox, 0
    peer.unix_url, peer.tcp_url = hello.unix_url, hello.tcp_url
    outbox.put(
        link.Welcome(
            cluster_id=ctl.cluster_id,
            ticket_key=ticket_key(ctl.secret, name, peer.fingerprint),
            heartbeat_s=min(timeout_s / 6, _MAX_HEARTBEAT_S),
            # It must run out before the node's tasks are given to another.
            lease_s=timeout_s * 2 / 3,
        )
    )
    tell_nodes(ctl, [name])
    if hello.cluster_id != ctl.cluster_id:
        ctl.journal.record(Forget(name, attempt) for attempt in hello.attempts)
        hello = peer.hello
    ctl.journal.record(nodes.on_joined(ctl.cluster, hello, time.time()))
    ctl.journal.record_node(name)
    if not ctl.cluster.nodes[name].catching_up:
        peer.caught_up.set()
    building.on_node_joined(ctl, name)
    snapshots.on_node_joined(ctl, name)


async def _listen(
    ctl: Controller, name: str, outbox: Outbox, socket: web.WebSocketResponse
) -> None:
    peer, node = ctl.peers[name], ctl.cluster.nodes[name]
    async for message in socket:
        if message.type is WSMsgType.ERROR:
            raise ConnectionError(str(message.data))
        if message.type is not WSMsgType.BINARY:
            break
        reports = _decode_reports(message.data)
        async with ctl.ending:
            if peer.outbox is not outbox:
                break
            peer.silent_rounds = 0
            decisions = [d for report in reports for d in _on_report(ctl, name, outbox, report)]
            if decisions:
                ctl.journal.record(decisions, hurry=not node.has_backlog)
        if node.catching_up:  # After a takeover all have thousands to report, and clients wait.
            await asyncio.sleep(0)
    outbox.closed.set()


def _on_report(ctl: Controller, name: str, outbox: Outbox, report: link.Report) -> list[Decision]:
    match report:
        case link.Ended():
            return attempts.on_ended(ctl.cluster, name, report.attempt, _sound(report.outcome))
        case link.Started():
            attempt = ctl.cluster.current(name, report.attempt)
            if attempt and attempt.job.interactive and attempt.started_at is not None:
                return []  # A node that joins again repeats itself.
            at = report.at if 0 <= report.at < link.MAX_TIME else time.time()
            decisions = attempts.on_started(ctl.cluster, name, report.attempt, at)
            if attempt and attempt.job.shows_starts_early:
                ctl.journal.record(decisions, hurry=bool(ctl.cluster.lanes.current()))
                decisions = []
            elif attempt and (attempt.needs.shared or attempt.start_unrecorded):
                ctl.journal.record()  # The next may be placed, or a client waits for the commit.
            elif ctl.cluster.targets:
                ctl.journal.record(hurry=False)  # Another job may have waited for this start.
            if not decisions:
                ctl.watchers.changed(report.attempt.job_id)
            return decisions
        case link.Rest():
            outbox.on_rest(report)
            ctl.journal.record(hurry=False)
            return pauses.on_rest(ctl.cluster, name, report)
        case link.Refused():
            return attempts.on_refused(ctl.cluster, name, report.attempt)
        case link.Heartbeat():
            report = offers.as_members_word(ctl.config, name, report)
            ctl.peers[name].heartbeat = replace(report, warm_layers=None)
            ctl.peers[name].caught_up.set()
            outbox.put(link.Pong())
            node = ctl.cluster.nodes[name]
            if report.problem != node.problem:
                log.warning("node %s: %s", name, report.problem or "its problem is over")
            if bool(report.pressure) != bool(node.pressure):
                log.info("node %s: %s", name, report.pressure or "its pressure is over")
            if nodes.on_heartbeat(ctl.cluster, name, report):
                ctl.journal.record()
            if ctl.catalog.queues:  # The node may have become usable.
                ctl.catalog.due.set()
        case link.BuildProgress():
            building.on_progress(ctl.catalog, name, report)
        case link.Built():
            building.on_answer(ctl, name, report)
        case link.Snapshotted():
            snapshots.on_answer(ctl.catalog, name, report)
        case link.AskSnapshot():
            ctl.catalog.asks.put_nowait((name, report))
    return []


def _sound(outcome: link.Outcome) -> link.Outcome:
    """An outcome that the database could not hold would fail every commit from then on."""
    if (
        outcome.state.is_final
        and 0 <= outcome.ended_at < link.MAX_TIME
        and 0 <= (outcome.started_at or 0) < link.MAX_TIME
        and abs(outcome.exit_code or 0) < 2**31
        and 0 <= outcome.collected_files < 2**31
        and 0 <= (outcome.max_memory_bytes or 0) < 2**63
    ):
        return outcome
    reason = "the node reported an impossible outcome"
    return link.Outcome(state=State.NODE_FAIL, reason=reason, ended_at=time.time())
