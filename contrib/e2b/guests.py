"""The sandboxes that the gateway has made: who may reach each, and when its time is up."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from weakref import WeakSet

from aiohttp import web

from dsec.contrib.e2b.leases import Lease, Leases
from dsec.contrib.e2b.output import Running
from dsec.contrib.gateway import Clients
from libdsec import Conflict, DSecClient, DSecError, Sandbox, SandboxEnded

NAME = "e2b"
LABEL = "e2b"
_RETRY_S = 5

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Guest:
    lease: Lease
    # As each caller who has proved to own it reaches it. The latest is last.
    handles: dict[DSecClient, Sandbox] = field(default_factory=dict)
    # By pid.
    processes: dict[int, Running] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None
    # Held while it is paused, resumed or given more time.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


def gone(sandbox_id: str) -> SandboxEnded:
    """The client goes by these words."""
    return SandboxEnded(f"sandbox {sandbox_id} was not found")


class Gateway:
    def __init__(
        self, leases: Leases, tasks: asyncio.TaskGroup, base_image: str, network: dict[str, bool]
    ) -> None:
        self.clients = Clients()
        self.tasks = tasks
        self.base_image = base_image
        self.network = network
        self._leases = leases
        self._guests: dict[str, Guest] = {}
        self._met: WeakSet[DSecClient] = WeakSet()

    async def client(self, token: str) -> DSecClient:
        client = await self.clients.of(token, "set E2B_API_KEY to one")
        if client not in self._met:
            await self.owned_by(client)  # An earlier gateway's timers are set again.
            self._met.add(client)
        return client

    async def owned_by(self, client: DSecClient) -> list[Guest]:
        found = await client.list_sandboxes(name=NAME)
        return [guest for sandbox in found if (guest := self.adopt(client, sandbox))]

    def adopt(self, client: DSecClient, sandbox: Sandbox, new: Lease | None = None) -> Guest | None:
        """`sandbox` is the client's own. It gets the `new` lease unless it has one."""
        guest = self._guests.get(sandbox.id)
        lease = guest.lease if guest else self._leases.find(sandbox.id)
        if lease is None or lease.mark != sandbox.labels.get(LABEL):
            if new is None:
                return None
            if guest:
                self.forget(guest)
            guest, lease = None, new
            self._leases.save(lease)
        if guest is None:
            guest = self._guests[sandbox.id] = Guest(lease)
            self._set_timer(guest, lease.ends_at)
        guest.handles.setdefault(client, sandbox)
        return guest

    async def find(self, token: str, sandbox_id: str) -> tuple[Guest, Sandbox]:
        client = await self.client(token)
        guest = self._guests.get(sandbox_id)
        if not (guest and client in guest.handles):
            # A list has only the caller's own, where a manager could attach to another's.
            await self.owned_by(client)
            guest = self._guests.get(sandbox_id)
        if not (guest and client in guest.handles):
            raise gone(sandbox_id)
        return guest, guest.handles[client]

    async def enter(self, http: web.Request) -> tuple[Guest, Sandbox]:
        """For a request that E2B's daemon inside the sandbox would get."""
        token, sandbox_id = (http.headers.get(h, "") for h in ("X-Access-Token", "E2b-Sandbox-Id"))
        guest, sandbox = await self.find(token, sandbox_id)
        if guest.lease.is_paused:
            if not guest.lease.auto_resume:
                raise SandboxEnded(f"{gone(sandbox_id)} running: it is paused; connect to it first")
            await self.resume(guest, sandbox, guest.lease.timeout_s)
        return guest, sandbox

    async def check_lives(self, guest: Guest, sandbox: Sandbox) -> None:
        """Before an answer from memory alone. It also shows that the token still holds."""
        if (await sandbox.state()).is_final:
            self.forget(guest)
            raise gone(sandbox.id)

    def set_end(self, guest: Guest, ends_at: float) -> None:
        guest.lease.ends_at = ends_at
        self._save(guest)

    async def pause(self, guest: Guest, sandbox: Sandbox) -> None:
        async with guest.turn:
            await sandbox.pause()
            guest.lease.is_paused = True
            self._save(guest)

    async def resume(self, guest: Guest, sandbox: Sandbox, timeout_s: int) -> None:
        """One that runs gets more time, but never less."""
        async with guest.turn:
            lease = guest.lease
            if lease.is_paused:
                await sandbox.resume()
                lease.is_paused, lease.ends_at = False, 0
            self.set_end(guest, max(lease.ends_at, time.time() + timeout_s))

    def forget(self, guest: Guest) -> None:
        if guest.timer:
            guest.timer.cancel()
        if self._guests.get(guest.lease.sandbox_id) is guest:
            del self._guests[guest.lease.sandbox_id]
            self._leases.remove(guest.lease)

    def _save(self, guest: Guest) -> None:
        if self._guests.get(guest.lease.sandbox_id) is guest:
            self._leases.save(guest.lease)
            self._set_timer(guest, guest.lease.ends_at)

    def _set_timer(self, guest: Guest, at: float) -> None:
        if guest.timer:
            guest.timer.cancel()
        if not guest.lease.is_paused:
            guest.timer = asyncio.get_running_loop().call_later(
                at - time.time(), lambda: self.tasks.create_task(self._time_out(guest))
            )

    async def _time_out(self, guest: Guest) -> None:
        for sandbox in reversed(list(guest.handles.values())):
            try:
                if guest.lease.auto_pause:
                    await self.pause(guest, sandbox)
                    return
                await sandbox.stop()
                self.forget(guest)
                return
            except SandboxEnded:
                self.forget(guest)
                return
            except DSecError as error:
                if error.http_status >= 500 or isinstance(error, Conflict):  # It may pass.
                    self._set_timer(guest, max(guest.lease.ends_at, time.time() + _RETRY_S))
                    return
                # Its token may have been revoked, and another's may do.
                log.warning("sandbox %s is past its timeout, but: %s", sandbox.id, error)
        # Its lease stays, for its owner's next token.
        self._guests.pop(guest.lease.sandbox_id, None)
