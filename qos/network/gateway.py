"""The gateway's sandboxes, and what each question of the daemon does to them."""

import asyncio
import logging
import os
import socket
from collections import deque
from contextlib import suppress
from ipaddress import ip_network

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
# A listener stays for as long as the gateway does.
_MOST_PORTS = 1024
_BACKLOG = 4096

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, config: NetworkConfig) -> None:
        self._always_guarded = (*GUARDED, *map(ip_network, config.guarded))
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
        self._proxy = Proxy(self._tenant_at, self._is_guarded, config.proxy_connections)
        self._ports: set[int] = set()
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
                        await asyncio.to_thread(self._router.reach_host, set())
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
        if len(self._ports | allowed.ports) > _MOST_PORTS:
            raise LimitExceeded(f"a node's host names may use {_MOST_PORTS:,} different ports")
        namespace = _open_namespace(question)
        try:
            router = self._router or await self._start_routing(namespace)
            if not router.reaches_host(allowed.versions):
                await asyncio.to_thread(router.reach_host, allowed.versions)
            for port in allowed.ports - self._ports:
                listener = router.listen(socket.SOCK_STREAM, port)
                await asyncio.start_server(self._proxy.serve, sock=listener, backlog=_BACKLOG)
                self._ports.add(port)
            is_new = question.name not in self._tenants
            tenant = self._admit(question.name, router, namespace)
            if 6 in allowed.versions and not tenant.has_ipv6:
                router.add_ipv6(tenant.slot, namespace)
                tenant.has_ipv6 = True
            self._allow(tenant, allowed, None if is_new else namespace)
            return str(address_of(tenant.slot))
        finally:
            os.close(namespace)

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
        return added(by_name, self._filter.denials(tenant.slot) if self._filter else NO_DENIALS)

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
        self._guarded = [*self._always_guarded, *map(ip_network, netlink.own_addresses())]
        if self._filter:
            self._filter.set_guards(self._guarded)


def _open_namespace(question: messages.SetRules) -> int:
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        namespace = os.open(f"/proc/{question.pid}/ns/net", os.O_RDONLY)
        if os.fstat(namespace).st_ino == question.inode:
            return namespace
        os.close(namespace)
    raise SandboxEnded("the sandbox has ended")
