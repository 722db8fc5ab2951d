"""One attempt's rules and the bound on its writes, and what they mean for its outcome."""

import asyncio
import logging
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from dsec.api import Guarding, RuleChange
from dsec.backends.interface import Moment, Sandbox
from dsec.dsecslurmd.verdict import Verdict
from dsec.errors import InvalidRequest
from dsec.files import replace_file
from dsec.link import Outcome
from dsec.qos.watchdog import Watchdog, Watched
from dsec.spec import NO_DENIALS, InteractiveSpec, JobSpec, Rules
from dsec.states import OWN_FAILURES, PLATFORM_FAILURES, State
from dsec.units import MIB, format_size

# A write that a quota refuses leaves up to this much of it unused.
_QUOTA_SLACK_BYTES = 2 * MIB

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """What a guard needs from its node."""

    watchdog: Watchdog
    default_disk_bytes: int


class Guard:
    _sandbox: Sandbox
    _watched: Watched | None = None
    _changing: asyncio.Lock | None = None
    _has_stopped_it = False
    was_changed = False

    def __init__(
        self,
        node: Bounds,
        spec: JobSpec | InteractiveSpec,
        folder: str,
        workdir: str,
        stop: Callable[[float, Verdict], None],
    ) -> None:
        self.rules = spec.rules
        self._node = node
        self._has_own_network = not (isinstance(spec, JobSpec) and spec.network == "host")
        self._has_binds = isinstance(spec, JobSpec) and (bool(spec.binds) or not spec.sealed)
        self._is_interactive = isinstance(spec, InteractiveSpec)
        self._was_asked_for = spec.disk_bytes is not None
        self._disk_bytes = node.default_disk_bytes if spec.disk_bytes is None else spec.disk_bytes
        self._name = folder.rpartition("/")[2]
        self._path = f"{folder}/rules"
        self._workdir = workdir
        self._stop = stop

    async def impose(self, sandbox: Sandbox) -> None:
        """Once its first files are there, and before anything runs."""
        self._bound(sandbox, is_new=True)
        if self.rules.network:
            await sandbox.guards.set_network(self.rules.network)
        if self.rules.protect or self.rules.hide:
            await self._set_file_rules(
                self.rules, "start with binds" if self._has_binds else "start"
            )

    def recover(self, sandbox: Sandbox) -> None:
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            self.rules = msgspec.msgpack.decode(file.read(), type=Rules)
        self._bound(sandbox, is_new=False)

    async def change(self, change: RuleChange) -> None:
        if change.network is not None and not self._has_own_network:
            raise InvalidRequest("a task on the host's network can't be given network rules")
        self.was_changed = True
        self._changing = self._changing or asyncio.Lock()
        async with self._changing:
            if change.network is not None:
                await self._sandbox.guards.set_network(change.network)
                self._keep(replace(self.rules, network=change.network))
            paths = {"protect": change.protect, "hide": change.hide}
            if given := {kind: each for kind, each in paths.items() if each is not None}:
                await self._set_file_rules(rules := replace(self.rules, **given), "later")
                self._keep(rules)

    async def report(self) -> Guarding:
        return Guarding(
            rules=self.rules,
            denials=await self._sandbox.guards.denials(self._has_own_network),
            address=self._sandbox.guards.address,
            disk_bytes=self._disk_bytes,
        )

    async def conclude(self, outcome: Outcome) -> Outcome:
        """With what was denied, and FAILED if it wrote too much. The sandbox is still there."""
        denials = await self._sandbox.guards.denials(self._has_own_network)
        if denials is not NO_DENIALS:
            outcome = replace(outcome, denials=denials)
        if self._has_stopped_it:
            is_over = outcome.state not in PLATFORM_FAILURES
        else:
            is_over = self._may_be_over(outcome.state) and await self._is_over()
        return replace(outcome, **self._verdict()._asdict(), snapshot=None) if is_over else outcome

    def close(self) -> None:
        if self._watched:
            self._node.watchdog.forget(self._watched)

    def _bound(self, sandbox: Sandbox, is_new: bool) -> None:
        self._sandbox = sandbox
        if not sandbox.guards.bound_writes(self._disk_bytes) and self._disk_bytes:
            self._watched = Watched(
                self._name,
                self._disk_bytes,
                sandbox.guards.written_bytes,
                self._cpu_seconds,
                self._on_excess,
            )
            self._node.watchdog.watch(self._watched, is_empty=is_new)

    def _may_be_over(self, state: State) -> bool:
        """For a script that may have ended between two of the watchdog's looks."""
        if self._is_interactive or not self._disk_bytes:
            return False
        if self._watched and (self._was_asked_for or self._node.watchdog.is_due(self._watched)):
            return state is State.COMPLETED or state in OWN_FAILURES
        return not self._watched and state in OWN_FAILURES

    async def _is_over(self) -> bool:
        slack_bytes = 0 if self._watched else min(_QUOTA_SLACK_BYTES, self._disk_bytes // 2)
        try:
            return await self._sandbox.guards.written_bytes() + slack_bytes > self._disk_bytes
        except OSError as error:
            log.warning("%s: can't be measured at its end: %s", self._name, error)
            return False

    def _cpu_seconds(self) -> float:
        try:
            return self._sandbox.usage().cpu_seconds or 0
        except OSError:
            return 0

    def _on_excess(self) -> None:
        self._has_stopped_it = True
        self._stop(0, self._verdict())

    def _verdict(self) -> Verdict:
        return Verdict(State.FAILED, f"reached its disk limit of {format_size(self._disk_bytes)}")

    async def _set_file_rules(self, rules: Rules, moment: Moment) -> None:
        protect, hide = (
            [posixpath.join(self._workdir, path) for path in paths]
            for paths in (rules.protect, rules.hide)
        )
        await self._sandbox.guards.set_files(protect, hide, moment)

    def _keep(self, rules: Rules) -> None:
        self.rules = rules
        replace_file(self._path, msgspec.msgpack.encode(rules))
