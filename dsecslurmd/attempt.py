"""The life of one sandbox, from its start or its recovery until nothing is left of it.

Every step can be repeated, and the outcome is kept until the controller has committed it. So a
daemon that finds a record simply lives the same life again from there.
"""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.messages import Audience
from dsec.backends.gpus import with_gpu_variables
from dsec.backends.interface import Backend, Outfit, Sandbox, SandboxSpec, SnapshotSpec
from dsec.calls import SCRIPT_KEY
from dsec.config import Language
from dsec.dsecslurmd.deadline import Deadline
from dsec.dsecslurmd.desk.commands import Commands
from dsec.dsecslurmd.desk.ledger import Ledger
from dsec.dsecslurmd.desk.setting import Defaults, Setting
from dsec.dsecslurmd.faults import Faults
from dsec.dsecslurmd.filenames import output_files
from dsec.dsecslurmd.fncall.pools import Pools
from dsec.dsecslurmd.fncall.reserve import Reserve
from dsec.dsecslurmd.gpus import Gpus
from dsec.dsecslurmd.guard import Bounds, Guard
from dsec.dsecslurmd.harvest import Keeper
from dsec.dsecslurmd.health import Health
from dsec.dsecslurmd.idleness import Idleness
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.logins import Login
from dsec.dsecslurmd.record import Record
from dsec.dsecslurmd.rest import Rest, Room
from dsec.dsecslurmd.snapshots import Snapshots, install_dsnap
from dsec.dsecslurmd.store_watch import StoreWatch
from dsec.dsecslurmd.verdict import NODE_RAN_OUT, Verdict, judge_failure
from dsec.errors import DSecError, InvalidRequest, SandboxEnded
from dsec.ids import AttemptId
from dsec.link import Ended, Outcome, PauseCause, Report, Start, Started
from dsec.qos.limits import Allowance
from dsec.spec import USUAL_VM, Recipients
from dsec.stacks import Packed, Packing
from dsec.states import State

# How long a sandbox may take over a step that should be quick, before it counts as hung.
_PATIENCE_S = 300
_REMOVAL_RETRY_S = 30
# How much longer a start may take when it has layers to fetch.
_FETCH_PATIENCE_S = 3600
_STORE_RETRY_S = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Facilities:
    """What an attempt needs from its node."""

    backend: Backend
    keeper: Keeper
    store_watch: StoreWatch
    health: Health
    ledger: Ledger
    snapshots: Snapshots
    room: Room
    bounds: Bounds
    gpus: Gpus
    pools: Pools
    reserve: Reserve
    languages: Mapping[str, Language]
    tasks: asyncio.TaskGroup
    sandboxes_folder: str
    report: Callable[[Report], None]
    # Called once the attempt no longer uses its CPUs and memory.
    release: Callable[[AttemptId], None]
    # Says what has been wrong with the node's disk since a time, if anything.
    disk_problem: Callable[[float], str]


class Attempt(ABC):
    _dsnap: asyncio.Task[None] | None = None
    _rest: Rest | None = None
    _waiting: asyncio.Timeout | None = None
    _is_stopped = False
    _admitted_at = 0.0
    # Their devices.
    _gpus: tuple[str, ...] = ()

    def __init__(self, node: Facilities, job: Job, start: Start) -> None:
        self.id = start.attempt
        self.job = job
        self.start = start
        self.allowance = Allowance(
            cpu_millis=start.cpu_millis,
            memory_bytes=start.memory_bytes,
            processes=job.limits.processes,
            shared=not job.reserves_memory,
            latency_class=job.spec.latency_class,
        )
        self.sandbox: Sandbox | None = None
        self.started_at: float | None = None
        self.outcome: Outcome | None = None
        self.idleness = Idleness()
        on_demand = node.backend.stacker.on_demand
        self.faults = Faults(on_demand, str(self.id), self.stop, self._guard_fault)
        self._decided = asyncio.Event()
        self._admitted = False
        # Set once it has started, or has ended without starting.
        self.settled = asyncio.Event()
        self.forgotten = asyncio.Event()
        self._node = node
        self._folder = f"{node.sandboxes_folder}/{self.id}"
        spec = start.interactive or job.spec
        self.guard = Guard(node.bounds, spec, self._folder, spec.workdir or job.workdir, self.stop)
        # Who commands run as, if not the sandbox's own user.
        self._login: Login | None = None
        self._commands: Commands | None = None
        self._deadline: Deadline | None = None

    @abstractmethod
    async def _launch(self, sandbox: Sandbox) -> Outcome:
        """Make a new sandbox ready, save its record, and carry on as `_resume` does."""

    @abstractmethod
    async def _resume(self, sandbox: Sandbox, record: Record) -> Outcome: ...

    @abstractmethod
    def _defaults(self, sandbox: Sandbox) -> Defaults:
        """For the commands that clients send."""

    @abstractmethod
    def _stop(self, grace_s: float, verdict: Verdict | None) -> None: ...

    @abstractmethod
    def _set_timers(self) -> None:
        """Once it has started, and whenever it pauses or wakes."""

    def signal(self, number: int, recipients: Recipients) -> None:
        """A frozen process takes it when it wakes."""
        if self.sandbox and self.started_at:
            self.sandbox.agent.signal(SCRIPT_KEY, number, self._audience(recipients))
            if self._rest and self.is_live:
                self._rest.rouse()

    def _audience(self, recipients: Recipients) -> Audience:
        """Only a submitted script stands apart. A foreground task's command is the work itself."""
        if recipients == "all" or self.job.spec.interactive:
            return Audience.SANDBOX
        if recipients == "script":
            return Audience.PROCESS
        return Audience.SANDBOX if self.job.spec.foreground else Audience.OTHERS

    @property
    def is_live(self) -> bool:
        return self.settled.is_set() and self.sandbox is not None and self.outcome is None

    @property
    def has_rested(self) -> bool:
        return self._rest is not None

    @property
    def pause_cause(self) -> PauseCause | None:
        return self._rest.cause if self._rest else None

    @property
    def paused_s(self) -> float:
        return self._rest.paused_s if self._rest else 0

    def rest(self) -> Rest:
        """Made on first use, since most sandboxes never pause."""
        if self._rest is None:
            assert self.sandbox
            self._rest = Rest(self._node.room, self.id, self.sandbox, self._set_timers)
        return self._rest

    def _guard_fault(self) -> str:
        return self.sandbox.guards.fault() if self.sandbox else ""

    def _first_files(self) -> tuple[tuple[str, bytes, int], ...]:
        return ()

    def decide(self, admitted: bool) -> None:
        """Its sandbox may be made before there is room for it, but nothing runs there until now."""
        self._admitted, self._admitted_at = admitted, time.time()
        self._decided.set()

    async def _turn(self) -> bool:
        await self._decided.wait()
        return self._admitted

    def stop(self, grace_s: float, verdict: Verdict | None = None) -> None:
        self._is_stopped = True
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)
        self.faults.give_up_reads(grace_s)
        self._stop(grace_s, verdict)

    def forget(self) -> None:
        self.forgotten.set()
        if self.outcome is None:
            self.stop(0)

    def check_memory(self) -> None:
        """A sandbox that lost a process to the node's shortage can't be trusted to go on."""
        if self.sandbox and self.outcome is None and self.sandbox.oom_kills().node:
            self.stop(0, NODE_RAN_OUT)

    def report(self) -> None:
        """Tell the controller how far this has got."""
        if self.forgotten.is_set():
            return
        if self.outcome and self._deadline is None:
            self._node.report(Ended(attempt=self.id, outcome=self.outcome))
        elif self.started_at:
            self._node.report(Started(attempt=self.id, at=self.started_at))
            if self._rest and self.paused_s:
                self._rest.report()

    def ended_error(self) -> SandboxEnded:
        outcome = self.outcome
        how = f": {outcome.state} {outcome.reason}".rstrip() if outcome else ""
        return SandboxEnded(f"the sandbox has ended{how}")

    def commands(self) -> Commands:
        """Made on first use, since most batch tasks never get a call."""
        if self._commands is None:
            if self.sandbox is None or self.outcome:
                raise self.ended_error()
            setting = self._setting(self.sandbox)
            book = self._node.ledger.book(str(self.id), self._folder)
            self._commands = Commands(setting, book, self.idleness, self._node.tasks)
        return self._commands

    def _setting(self, sandbox: Sandbox) -> Setting:
        return Setting(
            sandbox=sandbox,
            defaults=self._defaults(sandbox),
            cpu_millis=self.start.cpu_millis,
            output_bytes=self.job.limits.output_bytes,
            on_node_shortage=self.check_memory,
            disk_problem=self._node.disk_problem,
            faults=self.faults,
            paused_s=lambda: self.paused_s,
        )

    def _with_gpus(self, variables: dict[str, str]) -> dict[str, str]:
        return with_gpu_variables(variables, len(self._gpus))

    def _new_record(self, sandbox: Sandbox) -> Record:
        job = self.job.without_script
        return Record(
            job=job, start=self.start, handle=sandbox.handle, gpus=self._gpus, login=self._login
        )

    async def snapshot(self, packing: Packing) -> Packed:
        await self.settled.wait()
        sandbox, limits = self.sandbox, self.job.limits
        if sandbox is None or self.outcome:
            raise self.ended_error()
        if self.start.stack is None:
            raise InvalidRequest("a host job has no snapshot; submit it with --image to seal it")
        defaults = self._defaults(sandbox)
        spec = SnapshotSpec(
            stack=self.start.stack,
            packing=packing,
            workdir=defaults.workdir,
            home=defaults.variables["HOME"],
            most_bytes=limits.snapshot_bytes,
            most_files=limits.snapshot_files,
            is_interactive=self.start.interactive is not None,
        )
        try:
            with self.idleness:
                async with self.faults.checked():
                    return await sandbox.snapshot(spec)
        except DSecError as error:
            if self.outcome or isinstance(error, AgentLost):
                raise self.ended_error() from None
            raise

    async def live(self, record: Record | None) -> None:
        begun = time.monotonic()
        try:
            async with Deadline(_PATIENCE_S) as self._deadline:
                outcome = await (self._recover(record) if record else self._begin())
        except (OSError, DSecError) as error:
            outcome = self._outcome(judge_failure(error, bool(record or self.started_at)))
            log.warning("%s: %s", self.id, outcome.reason)
        except Exception as error:
            # A fault in one attempt must end that attempt, not the daemon and its other ones.
            log.exception("%s: unexpected error", self.id)
            outcome = self._outcome(Verdict(State.NODE_FAIL, f"internal error: {error!r}"))
        self._deadline = None
        if self.outcome is None:
            outcome = await self._excuse(await self.faults.judge(outcome), begun)
        outcome = await self._node.health.judge(outcome, bool(record or self.started_at))
        self.idleness.restart()
        self.guard.close()
        if self._dsnap:
            self._dsnap.cancel()
        self.outcome = outcome
        self.settled.set()
        if self._rest:
            await self._rest.close()
        self._let_go(outcome)
        if self.job.has_gpus and self.sandbox is None:
            self._node.gpus.release(self.id)
        if await self._turn():
            self._node.health.ended[outcome.state] += 1
            self._node.release(self.id)
            self.report()
            await self.forgotten.wait()
        try:
            await self._end_sandbox()
        except OSError as error:
            log.warning("%s: can't be stopped yet: %s", self.id, error)  # Its removal tries again.
        if self._commands:
            await self._commands.close()
        self._node.ledger.discard(str(self.id))
        await self._remove()
        if self.job.has_gpus:
            self._node.gpus.release(self.id)

    def _let_go(self, outcome: Outcome) -> None:  # noqa: B027
        """Its chance to give its sandbox to another, and to leave `sandbox` None."""

    async def _remove(self) -> None:
        await remove_sandbox(self._node.backend, self.faults.name)

    async def _excuse(self, outcome: Outcome, begun: float) -> Outcome:
        """Outages requeue without limit, so an attempt that failed at once waits as a read does."""
        if outcome.state is not State.NODE_FAIL or (self.start.interactive and self.started_at):
            return outcome
        if not await (watch := self._node.store_watch).was_away_since(begun):
            return outcome
        until = begun + self._node.keeper.timeout_s
        while watch.outage and not self._is_stopped and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(_STORE_RETRY_S)
        return replace(outcome, store_was_away=True)

    async def _begin(self) -> Outcome:
        if not self.job.has_gpus or await self._unless_stopped(self._claim_gpus(), None):
            self.sandbox = await self._get_sandbox()
        if self.sandbox is None:
            return self._outcome(Verdict(State.CANCELLED))
        if self.start.allow_snapshot:
            await install_dsnap(self.sandbox.agent)
            self._serve_dsnap(self.sandbox)
        return await self._launch(self.sandbox)

    async def _claim_gpus(self) -> None:
        spec = self.job.spec
        self._gpus = await self._node.gpus.claim(self.id, spec.gres, spec.gpu_mode == "exclusive")
        self._expect_within(0)

    async def _get_sandbox(self) -> Sandbox | None:
        """None if the attempt is stopped first."""
        backend, name, seen = self._node.backend, self.faults.name, self.job.surroundings
        has_layers = self.start.stack and self.start.stack.layers
        if (has_layers or seen.boots) and not await self._unless_stopped(
            backend.fetch(name, seen), _FETCH_PATIENCE_S
        ):
            return None
        rules, interactive = self.guard.rules, self.start.interactive
        spec = SandboxSpec(
            name=name,
            surroundings=seen,
            allowance=self.allowance,
            outfit=Outfit(self.job.for_calls, self._node.gpus.hardware.files_for(self._gpus)),
            output_files=output_files(self.job, self.id.task_index),
            files=self._first_files(),
            runs_script=not (self.job.spec.interactive or self.job.for_calls),
            is_awaited=self.job.spec.interactive and not self.job.for_calls,
            has_file_rules=bool(rules.protect or rules.hide),
            vm=interactive.vm if interactive else USUAL_VM,
        )
        if not seen.boots:
            return await backend.start(spec)

        async def boot() -> None:
            self.sandbox = await backend.start(spec)

        await self._unless_stopped(boot(), _FETCH_PATIENCE_S)
        return self.sandbox

    async def _unless_stopped(self, step: Awaitable[None], patience_s: float | None) -> bool:
        self._expect_within(patience_s)
        try:
            async with asyncio.timeout(0 if self._is_stopped else None) as self._waiting:
                await step
        except TimeoutError:
            if not self._is_stopped:
                raise
        finally:
            self._waiting = None
        return not self._is_stopped

    async def _recover(self, record: Record) -> Outcome:
        self.started_at, self._login = record.started_at, record.login
        if record.outcome:
            return record.outcome
        self._gpus = record.gpus
        self._node.gpus.hold(self.id, record.gpus, self.job.spec.gpu_mode == "exclusive")
        self.faults.name = record.loan.name if record.loan else self.faults.name
        self.sandbox = await self._node.backend.recover(self.faults.name, record.handle)
        await self.sandbox.agent.hello()
        self.guard.recover(self.sandbox)
        resting = await self.sandbox.agent.rest()
        if resting.note or resting.before_s:
            await self.rest().recover(resting)
        if not resting.note:
            self.sandbox.keep_memory()
            await self.sandbox.thaw()
        if self.start.allow_snapshot:
            self._serve_dsnap(self.sandbox)
        if self._node.ledger.has_book(str(self.id)):
            await self.commands().recover()
        return await self._resume(self.sandbox, record)

    def _serve_dsnap(self, sandbox: Sandbox) -> None:
        most = self.job.limits.own_snapshots
        self._dsnap = self._node.snapshots.serve_dsnap(self.id, sandbox.agent, most)

    def _started(self, at: float) -> None:
        if at >= self._admitted_at:  # Not one that an earlier daemon started.
            self._node.health.on_start(at - self._admitted_at)
        self.started_at = at
        self.settled.set()
        self.report()

    async def _end_sandbox(self) -> None:
        if self._rest:
            await self._rest.close()
        sandbox, self.sandbox = self.sandbox, None
        if sandbox:
            await sandbox.stop()

    def _expect_within(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.set(math.inf if seconds is None else seconds + _PATIENCE_S)

    def _outcome(self, verdict: Verdict) -> Outcome:
        state, reason = verdict
        return Outcome(state=state, reason=reason, started_at=self.started_at, ended_at=time.time())


async def remove_sandbox(backend: Backend, name: str) -> None:
    """Keep trying: a process that is stuck in the kernel holds its cgroup until it comes out."""
    while True:
        try:
            return await backend.remove(name)
        except (OSError, DSecError) as error:
            log.warning("%s: can't be removed yet: %s", name, error)
            await asyncio.sleep(_REMOVAL_RETRY_S)
