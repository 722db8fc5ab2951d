"""The node's side of the link: dials the controller, passes orders in and reports out."""

import asyncio
import logging
import time
from pathlib import Path

import aiohttp
import msgspec

from dsec import link
from dsec.dsecslurmd.dialling import Dial
from dsec.dsecslurmd.identity import Identity, save_identity
from dsec.dsecslurmd.node import Node
from dsec.errors import Conflict, Unauthenticated, Unavailable
from dsec.units import MIB

# In `Hello.tcp_url`, until the link shows which address that is.
ANY_ADDRESS = "{host}"
_REDIAL_S = (0.05, 0.1, 0.2, 0.5)
_WELCOME_PATIENCE_S = 30
# While tasks wait here, reports gather to share a commit: for less time than even no-ops would
# take to use up the backlog.
_GATHER_PER_TASK_S, _MAX_GATHER_S = 0.002, 0.1
# A frame ends with the report that takes it to one of these.
_FRAME_REPORTS, _FRAME_BYTES = 48, 8 * MIB

_decode_orders = msgspec.msgpack.Decoder(link.Orders).decode

log = logging.getLogger(__name__)


class Uplink:
    def __init__(
        self,
        node: Node,
        identity: Identity,
        identity_file: Path,
        dial: Dial,
        hello: link.Hello,
    ) -> None:
        self._node = node
        self._identity = identity
        self._identity_file = identity_file
        self._open = dial
        self._hello = hello
        self._reports: list[link.Report] = []
        self._has_reports = asyncio.Event()
        self._failures = 0

    async def run(self) -> None:
        """Stay linked for ever. Only a controller that rejects this node ends it."""
        while True:
            try:
                await self._dial()
            except* (aiohttp.ClientError, OSError, Unavailable) as errors:
                if not self._failures:
                    log.warning("no link to the controller: %r", errors.exceptions[0])
            except* Unauthenticated as errors:
                # Its tasks run elsewhere by now, so they must not go on here.
                if not self._node.attempts:
                    raise errors.exceptions[0] from None
                self._node.obey([link.Forget(attempt=key) for key in self._node.attempts])
            finally:
                self._node.disconnected()
                self._reports.clear()
            await asyncio.sleep(_REDIAL_S[min(self._failures, len(_REDIAL_S) - 1)])
            self._failures += 1

    async def _dial(self) -> None:
        async with self._open() as socket:
            cluster_id, held = self._identity.cluster_id, self._node.held()
            hello = msgspec.structs.replace(self._hello, cluster_id=cluster_id, attempts=held)
            await socket.send_bytes(msgspec.msgpack.encode(_with_address(hello, socket)))
            first, *rest = (await self._receive(socket, _WELCOME_PATIENCE_S)).orders
            welcome = self._accept(first)
            self._failures = 0
            log.info("linked to the controller, epoch %d", self._identity.epoch)
            self._node.connected(self._send)
            self._node.obey(rest)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(socket))
                tasks.create_task(self._beat(welcome.heartbeat_s))
                while True:
                    self._node.obey((await self._receive(socket, welcome.lease_s)).orders)

    async def _receive(
        self, socket: aiohttp.ClientWebSocketResponse, lease_s: float
    ) -> link.Orders:
        since = time.monotonic()
        message = await socket.receive(timeout=lease_s)
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise Unavailable("the controller closed the link")
        # After a suspension, orders wait in the socket that the controller has since taken back.
        if time.monotonic() - since > lease_s:
            raise Unavailable("the lease ran out")
        orders = _decode_orders(message.data)
        first = orders.orders[0] if orders.orders else None
        if isinstance(first, link.Welcome) and first.cluster_id != self._identity.cluster_id:
            self._identity.epoch = 0
        if orders.epoch < self._identity.epoch:
            raise Unavailable(f"the controller's epoch {orders.epoch} is stale")
        self._identity.epoch = orders.epoch
        for order in orders.orders:
            if isinstance(order, link.Revoked) and order.token_ids != self._identity.revoked:
                self._identity.revoked = order.token_ids
                self._save_identity()
        return orders

    def _accept(self, first: link.Order) -> link.Welcome:
        if isinstance(first, link.Rejected):
            raise Conflict(f"the controller rejects this node: {first.reason}")
        if not isinstance(first, link.Welcome):
            raise Unavailable("the controller sent no welcome")
        if first.cluster_id != self._identity.cluster_id and self._node.attempts:
            # The database is a new one, whose jobs will have the same ids.
            self._node.obey([link.Forget(attempt=key) for key in self._node.attempts])
            raise Unavailable("the sandboxes of another cluster must go first")
        self._identity.cluster_id, self._identity.ticket_key = first.cluster_id, first.ticket_key
        self._save_identity()
        return first

    def _save_identity(self) -> None:
        try:
            save_identity(self._identity_file, self._identity)
        except OSError as error:
            # On a full disk the node must still link, to hand in its results.
            log.warning("can't save %s: %s", self._identity_file, error.strerror)

    def _send(self, report: link.Report) -> None:
        last = self._reports[-1] if self._reports else None
        # A script's outcome tells its start too.
        if (
            isinstance(report, link.Ended)
            and isinstance(last, link.Started)
            and last.attempt == report.attempt
            and not self._node.attempts[report.attempt].start.interactive
        ):
            self._reports.pop()
        self._reports.append(report)
        self._has_reports.set()

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        while await self._has_reports.wait():
            if backlog := self._node.backlog:
                await asyncio.sleep(min(backlog * _GATHER_PER_TASK_S, _MAX_GATHER_S))
            while self._reports:
                await socket.send_bytes(take_frame(self._reports))
            self._has_reports.clear()

    async def _beat(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            self._node.beat()


def take_frame(reports: list[link.Report]) -> bytes:
    """Removes from `reports` those that it holds."""
    encoded, size_bytes = [], 0
    for report in reports[:_FRAME_REPORTS]:
        encoded.append(msgspec.Raw(msgspec.msgpack.encode(report)))
        if (size_bytes := size_bytes + len(encoded[-1])) >= _FRAME_BYTES:
            break
    del reports[: len(encoded)]
    return msgspec.msgpack.encode(encoded)


def _with_address(hello: link.Hello, socket: aiohttp.ClientWebSocketResponse) -> link.Hello:
    """A node that listens on all addresses gives the one from which it reaches the controller."""
    if ANY_ADDRESS not in hello.tcp_url:
        return hello
    host = (socket.get_extra_info("sockname") or [""])[0]
    if not host:
        raise Unavailable("the controller closed the link")
    url = hello.tcp_url.replace(ANY_ADDRESS, f"[{host}]" if ":" in host else host)
    return msgspec.structs.replace(hello, tcp_url=url)
