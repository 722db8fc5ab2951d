"""The guard rails of one container: its link to the gateway, its file rules, and its writes."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from dsec.backends.agent.protocol import Agent
from dsec.backends.agent.visit import VisitFailed, namespace_of, visit
from dsec.backends.container import file_rules
from dsec.backends.container.file_rules import Covers
from dsec.backends.container.stillness import Stillness
from dsec.backends.interface import Moment
from dsec.config import Config
from dsec.denials import added
from dsec.files import replace_file
from dsec.home import NodeHome
from dsec.plan import Plan
from dsec.qos import apparmor, quotas
from dsec.qos.apparmor import Profiles
from dsec.qos.network.client import GATEWAY_DIED, GatewayClient, Link
from dsec.qos.network.compiler import obstacle
from dsec.spec import NO_DENIALS, Denials

_FOLDER_SLOT = 1
_MOST_BYTES = 2**62


class State(msgspec.Struct, frozen=True, kw_only=True):
    """Saved in the sandbox's folder, if it ever has a rule."""

    link: Link | None = None
    covers: Covers = Covers()
    # It has an AppArmor profile.
    is_confined: bool = False
    # Its mounts were being changed, and may be neither the old ones nor the new.
    is_torn: bool = False


_NO_STATE = State()


@dataclass(frozen=True, kw_only=True)
class Guardians:
    """What all the containers of a node share."""

    gateway: GatewayClient
    # None without AppArmor.
    profiles: Profiles | None
    has_quotas: bool
    # Those whose folder is known to hold no state, which spares their removal a look.
    stateless: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, node: NodeHome, settings: Config, unique_name: str) -> "Guardians":
        has_apparmor = settings.node.apparmor and apparmor.is_available()
        return cls(
            gateway=GatewayClient(node, settings),
            profiles=Profiles(unique_name) if has_apparmor else None,
            has_quotas=quotas.are_enforced(str(node.sandboxes)),
        )

    @property
    def features(self) -> list[str]:
        has = {"ebpf": not obstacle(), "apparmor": self.profiles, "disk-quotas": self.has_quotas}
        return [name for name, found in has.items() if found]

    @property
    def lacks(self) -> list[str]:
        return ["No eBPF: network rules can allow names, but no addresses."] if obstacle() else []

    def prepare(self, folder: str) -> None:
        """For a sandbox's folder that is still empty."""
        if self.has_quotas:
            quotas.begin(folder)

    def close(self) -> None:
        if self.profiles:
            self.profiles.close()

    async def release(self, folder: str) -> None:
        """Before the folder is removed."""
        name = os.path.basename(folder)
        state = _NO_STATE if name in self.stateless else _load(folder)
        self.stateless.discard(name)
        if state.link:
            await self.gateway.forget(name)
        if (state.is_confined or state.is_torn) and self.profiles:
            self.profiles.remove(name)
        if self.has_quotas:
            with suppress(FileNotFoundError):
                quotas.bound(folder, 0)


class Guards:
    def __init__(
        self,
        node: Guardians,
        agent: Agent,
        pid: int,
        folder: str,
        *,
        stillness: Callable[[], Stillness],
        unrouted_count: Callable[[], int],
        is_new: bool,
    ) -> None:
        self._node = node
        self._stillness = stillness
        self._unrouted_count = unrouted_count
        self._agent = agent
        self._pid = pid
        self._folder = folder
        self._name = os.path.basename(folder)
        self._state = _NO_STATE if is_new else _load(folder)
        if is_new:
            node.stateless.add(self._name)
        if self._state.is_confined and node.profiles:
            node.profiles.adopt(self._name)

    @property
    def address(self) -> str:
        return self._state.link.address if self._state.link else ""

    def fault(self) -> str:
        if self._state.is_torn:
            return "a change of its file rules was cut short"
        link = self._state.link if self.address else None
        return GATEWAY_DIED if link and link.gateway_pid != self._node.gateway.pid else ""

    def confine(self, plan: Plan) -> None:
        if self._state.is_confined and self._node.profiles:
            self._node.profiles.confine(plan, self._name)

    async def set_network(self, rules: Mapping[str, bool]) -> None:
        gateway = self._node.gateway
        if not (self.address or any(rules.values())):
            gateway.check(rules)
            return
        if not self.address:
            # First, so that the gateway is told of the sandbox's end whatever happens now.
            self._save(link=Link(await gateway.live_pid(), ""))
        async with namespace_of(self._agent, self._pid, "net") as namespace:
            inode = os.fstat(namespace).st_ino
        link = self._state.link
        assert link
        address = await gateway.set_rules(self._name, self._pid, inode, rules)
        if address != link.address:
            self._save(link=link._replace(address=address))

    async def set_files(self, protect: Sequence[str], hide: Sequence[str], moment: Moment) -> None:
        old, has_run = self._state.covers, moment == "later"
        new = await file_rules.find_covers(self._agent, protect, hide, old)
        if new == old:
            return
        profiles, plan = self._node.profiles, Plan()
        async with (
            namespace_of(self._agent, self._pid, "mnt") as namespace,
            self._stillness().throughout(plan) if has_run else nullcontext(),
        ):
            plan.enter_mounts()
            file_rules.change(plan, old, new, moment, readable=profiles is not None)
            # For the next daemon, should this one die now.
            self._write(replace(self._state, is_torn=True))
            is_torn = True
            try:
                await visit(namespace, plan)
                self._state = replace(self._state, covers=new, is_confined=profiles is not None)
                if profiles:
                    await profiles.load(self._name, new.paths(hides=False), new.paths(hides=True))
                is_torn = False
            except VisitFailed as error:
                is_torn = error.said.startswith(file_rules.CHECKED)
                raise file_rules.explained(error, has_run) from None
            finally:
                self._save(is_torn=is_torn)

    async def denials(self, has_own_network: bool) -> Denials:
        state, profiles = self._state, self._node.profiles
        count = self._unrouted_count() if has_own_network else 0
        if not (count or state.link or state.is_confined):
            return NO_DENIALS
        parts = [Denials(connections=count)]
        if state.link:
            parts.append(await self._node.gateway.denials(self._name))
        if state.is_confined and profiles:
            tally = profiles.denied(self._name)
            parts.append(Denials(files=tally.total, targets=tally.targets))
        return added(*parts)

    def bound_writes(self, limit_bytes: int) -> bool:
        if self._node.has_quotas:
            quotas.bound(self._folder, limit_bytes)
        return self._node.has_quotas

    async def written_bytes(self) -> int:
        if self._node.has_quotas:
            return quotas.used_bytes(self._folder)
        names = [n for n in os.listdir(self._folder) if n.startswith(("upper", "work", "tmp"))]
        plan = Plan()
        plan.open(_FOLDER_SLOT, self._folder, os.O_PATH)
        plan.enter_mounts()
        plan.measure(_FOLDER_SLOT, names)
        async with namespace_of(self._agent, self._pid, "mnt") as namespace:
            try:
                return int(await visit(namespace, plan))
            except VisitFailed as error:
                if error.errno == errno.ENAMETOOLONG:
                    return _MOST_BYTES  # Or folders that nest too deeply would hide any amount.
                raise

    def _save(self, **changes: object) -> None:
        self._state = replace(self._state, **changes)
        self._write(self._state)

    def _write(self, state: State) -> None:
        self._node.stateless.discard(self._name)
        replace_file(f"{self._folder}/guards", msgspec.msgpack.encode(state))


def _load(folder: str) -> State:
    try:
        with open(f"{folder}/guards", "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=State)
    except (FileNotFoundError, msgspec.DecodeError):
        return _NO_STATE
