"""The daemon's side of the gateway: starts it, gives it rules, and notices its death."""

import asyncio
import logging
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from dsec.allowlist import resolve
from dsec.config import Config
from dsec.errors import DSecError, Unsupported, from_code
from dsec.home import NodeHome
from dsec.qos.network import compiler, messages
from dsec.qos.network.firewall import Firewall
from dsec.services import known_services
from dsec.sidecar import Reply, Sidecar
from dsec.spec import NO_DENIALS, Denials

GATEWAY_DIED = "the node's network gateway died"
# A gateway that is silent for longer is killed.
_PATIENCE_S = 120
_ROUND_S = 0.5

T = TypeVar("T")
log = logging.getLogger(__name__)


class Link(NamedTuple):
    """A sandbox's. It is saved on the node."""

    gateway_pid: int
    address: str


class GatewayClient:
    def __init__(self, node: NodeHome, config: Config) -> None:
        self._config = config.network
        command = ("dsec.qos.network", str(node.cluster), node.path.name)
        self._sidecar = Sidecar(command, node.gateway_pid_file, node.gateway_socket)
        self._socket = node.gateway_socket
        self._services = known_services(config.services)
        self._starting = asyncio.Lock()

    @property
    def pid(self) -> int | None:
        return self._sidecar.pid

    async def set_rules(self, name: str, pid: int, inode: int, rules: Mapping[str, bool]) -> str:
        """For the network namespace with this inode, which `pid` is in. Returns its address."""
        question = messages.SetRules(name, pid, inode, resolve(rules, self._services), self._config)
        return await self._ask(question, Reply[str])

    def check(self, rules: Mapping[str, bool]) -> None:
        resolve(rules, self._services)

    async def denials(self, name: str) -> Denials:
        try:
            return await self._ask(messages.GetDenials(name), Reply[Denials])
        except DSecError:
            return NO_DENIALS  # The attempt ends as the platform's failure.

    async def forget(self, name: str) -> None:
        with suppress(DSecError):  # A gateway that has died knows nobody.
            await self._ask(messages.Forget(name), Reply[bool])

    async def stop(self) -> None:
        """Only when no sandbox is left."""
        has_run = self._socket.exists()
        await self._sidecar.stop()
        if has_run and not compiler.obstacle():
            try:
                await asyncio.to_thread(lambda: Firewall().close())  # In case it was killed.
            except (Unsupported, OSError) as error:
                log.warning("can't restore the host's firewall: %s", error)

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Calls once at first, and then whenever a gateway has started or died."""
        known: int | None = -1
        while True:
            await asyncio.sleep(_ROUND_S)
            if known != (known := self.pid):
                on_change()

    async def live_pid(self) -> int:
        """It is started if need be."""
        async with self._starting:
            if pid := self.pid:
                return pid
            complaint = await asyncio.to_thread(self._sidecar.spawn)
            if pid := self.pid:
                return pid
        raise DSecError(f"the network gateway did not start: {complaint or 'it was killed'}")

    async def _ask(self, question: messages.Question, kind: type[Reply[T]]) -> T:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                reply = await self._exchange(question, kind)
        except TimeoutError:
            log.warning("the network gateway does not answer, so it is killed")
            self._sidecar.signal(signal.SIGKILL)
            raise DSecError(GATEWAY_DIED) from None
        if reply.error:
            raise from_code(reply.error.code, reply.error.message)
        assert reply.answer is not None
        return reply.answer

    async def _exchange(self, question: messages.Question, kind: type[Reply[T]]) -> Reply[T]:
        while True:
            try:
                return await self._sidecar.exchange(question, kind)
            except (OSError, msgspec.DecodeError):
                if not self.pid:
                    raise DSecError(GATEWAY_DIED) from None
            await asyncio.sleep(0.02)  # An earlier daemon has only just started it.
