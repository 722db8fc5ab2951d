"""The gateway's sandboxes, and what each question of the daemon does to them."""

import asyncio
import logging
import os
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_network

from msgspec.structs import replace

from dsec.allowlist import AllowList, Range
from dsec.config import NetworkConfig
from dsec.denials import added
from dsec.errors import DSecError, LimitExceeded, SandboxEnded, Unsupported
from dsec.qos.network import compiler, dns, messages, netlink
from dsec.qos.network.addresses import (
    FIRST_SLOT,
    GATEWAY_SLOT,
    GUARDED,
    SLOTS,
    Address,
    Network,
    address_of,
    slot_at,
)
from dsec.qos.network.cutting import cut
from dsec.qos.network.filter import Filter
from dsec.qos.network.proxy import Proxy
from dsec.qos.network.router import Router
from dsec.qos.network.tenant import Tenant
from dsec.spec import NO_DENIALS, Denials

# How long addresses may be out of reach after the host's firewall has been loaded anew.
_MENDING_S = 5
# Past this many, those that no sandbox needs are closed.
_KEPT_LISTENERS = 64
_BACKLOG = 4096

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self) -> None:
        self._config = NetworkConfig()
        self._guarded: list[Network] = []
        self._obstacle, self._filter = compiler.obstacle(), None
        try:
            self._filter = None if self._obstacle else Filter()
        except Unsupported as error:
            log.warning("only names can be allowed: %s", error)
            self._obstacle = str(error)
        self._router: Router | None = None
        self._tenants: dict[str, Tenant] = {}
        self._by_slot: dict[int, Tenant] = {}
        # The longest unused first, by when the kernel has long taken its link away.
        self._free_slots = deque(range(FIRST_SLOT, SLOTS))
        self._proxy = Proxy(
            self._tenant_at, self._is_guarded, lambda: self._config.proxy_connections
        )
        self._listeners: dict[int, asyncio.Server] = {}
        # Not one of those that look names up, which sandboxes can keep busy.
        self._host_thread = ThreadPoolExecutor(1)
        self._changing = asyncio.Lock()
        self._address_changes = netlink.address_changes()
        asyncio.get_running_loop().add_reader(self._address_changes, self._guard_own_addresses)
        self._guard_own_addresses()

    async def answer(self, question: messages.AnyQuestion) -> object:
        match question:
            case messages.SetRules():
                try:
                    async with self._changing:
                        return await self._set_rules(question)
                except OSError as error:
                    raise DSecError(f"can't link the sandbox: {error.strerror}") from None
            case messages.GetDenials():
                return self._denials(question.name)
            case messages.Forget():
                async with self._changing:
                    return self._forget(question.name)

    async def keep_mending(self) -> None:
        while True:
            await asyncio.sleep(_MENDING_S)
            try:
                async with self._changing:
                    if self._router:
                        await self._reach_host(self._router, set())
            except (DSecError, OSError) as error:
                log.warning("can't keep the host's firewall open: %s", error)

    async def close(self) -> None:
        await self._changing.acquire()
        if self._router:
            self._router.close()

    async def _set_rules(self, question: messages.SetRules) -> str:
        allowed = question.allowed
        if allowed.versions and not self._filter:
            raise Unsupported(f"a rule for an address needs eBPF, but {self._obstacle}")
        if question.config != self._config:
            self._config = question.config
            self._guard_own_addresses()
        namespace = _open_namespace(question)
        try:
            router = self._router or await self._start_routing(namespace)
            if not router.reaches_host(allowed.versions):
                await self._reach_host(router, allowed.versions)
            await self._listen(router, allowed.ports)
            is_new = question.name not in self._tenants
            tenant = self._admit(question.name, router, namespace)
            if 6 in allowed.versions and not tenant.has_ipv6:
                router.add_ipv6(tenant.slot, namespace)
                tenant.has_ipv6 = True
            self._allow(tenant, allowed, None if is_new else namespace)
            return str(address_of(tenant.slot))
        finally:
            os.close(namespace)

    async def _reach_host(self, router: Router, versions: set[int]) -> None:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._host_thread, router.reach_host, versions)

    async def _listen(self, router: Router, ports: set[int]) -> None:
        missing = ports - self._listeners.keys()
        if missing and len(self._listeners) > _KEPT_LISTENERS:
            used = ports.union(*(tenant.allowed.ports for tenant in self._tenants.values()))
            for port in self._listeners.keys() - used:
                self._listeners.pop(port).close()
        for port in missing:
            self._listeners[port] = await asyncio.start_server(
                self._proxy.serve, sock=router.listen(socket.SOCK_STREAM, port), backlog=_BACKLOG
            )

    async def _start_routing(self, beside: int) -> Router:
        router = Router(beside, self._filter)
        await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: dns.Resolver(self._tenant_at), sock=router.listen(socket.SOCK_DGRAM, dns.PORT)
        )
        self._router = router
        return router

    def _admit(self, name: str, router: Router, namespace: int) -> Tenant:
        if name not in self._tenants:
            if not self._free_slots:
                raise LimitExceeded(f"a node can link {SLOTS - FIRST_SLOT:,} sandboxes")
            slot = self._free_slots[0]
            self._free_slots.rotate(-1)
            router.link(slot, namespace)
            self._tenants[name] = self._by_slot[slot] = Tenant(self._free_slots.pop())
        return self._tenants[name]

    def _allow(self, tenant: Tenant, allowed: AllowList, namespace: int | None) -> None:
        """With `namespace`, it cuts the connections there that are no longer allowed."""
        tenant.allowed = allowed
        tenant.cut_connections()
        if not (allow_lists := self._filter):
            return
        gateway, slot = address_of(GATEWAY_SLOT).packed, tenant.slot
        doors = [("udp", dns.PORT), *(("tcp", port) for port in allowed.ports)]
        allow_lists.set_rules(
            slot, [*allowed.ranges, *(Range(gateway, 32, *d, True) for d in doors)]
        )

        def is_allowed(far: Address, protocol: str, port: int) -> bool:
            is_own = far.is_loopback or far == address_of(slot, far.version)
            return is_own or allow_lists.allows(slot, far, protocol, port)

        if namespace is not None:
            cut(namespace, is_allowed)

    def _denials(self, name: str) -> Denials:
        if not (tenant := self._tenants.get(name)):
            return NO_DENIALS
        by_name = Denials(connections=tenant.denied.total, targets=tenant.denied.targets)
        by_address = self._filter.denials(tenant.slot) if self._filter else NO_DENIALS
        # Every allowed name leads here, so this was one of them, on a port that is not allowed.
        own = f"{address_of(GATEWAY_SLOT)}:"
        targets = {k.replace(own, "(an allowed name):"): n for k, n in by_address.targets.items()}
        return added(by_name, replace(by_address, targets=targets))

    def _forget(self, name: str) -> bool:
        if tenant := self._tenants.pop(name, None):
            self._allow(tenant, AllowList(), None)
            if self._filter:
                self._filter.forget(tenant.slot)
            del self._by_slot[tenant.slot]
            self._free_slots.append(tenant.slot)
        return tenant is not None

    def _tenant_at(self, address: str) -> Tenant | None:
        return self._by_slot.get(slot_at(address))

    def _is_guarded(self, address: Address) -> bool:
        return any(address in network for network in self._guarded)

    def _guard_own_addresses(self) -> None:
        with suppress(OSError):
            while self._address_changes.recv(1):
                pass
        self._guarded = [
            *GUARDED,
            *map(ip_network, (*self._config.guarded, *netlink.own_addresses())),
        ]
        if self._filter:
            self._filter.set_guards(self._guarded)


def _open_namespace(question: messages.SetRules) -> int:
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        namespace = os.open(f"/proc/{question.pid}/ns/net", os.O_RDONLY)
        if os.fstat(namespace).st_ino == question.inode:
            return namespace
        os.close(namespace)
    raise SandboxEnded("the sandbox has ended")
