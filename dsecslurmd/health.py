"""Whether this node is fit to take tasks. While it is not, it tells the controller why.

A user can make any number of starts fail, in ways that look just like a broken node. So failed
starts only make the node try a sandbox of its own, which holds nothing that a user chose.
"""

import asyncio
import errno
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from dsec.backends.interface import Backend, SandboxSpec, Surroundings
from dsec.config import Monitoring
from dsec.dsecslurmd.verdict import judge_failure
from dsec.errors import DSecError
from dsec.home import NodeHome
from dsec.hooks import HookFailed, run_hook
from dsec.link import Outcome
from dsec.metrics import Timing
from dsec.qos.limits import Allowance
from dsec.spec import Stack
from dsec.states import State
from dsec.store.threads import off_loop
from dsec.units import MIB

_TRIAL = SandboxSpec(
    name="trial",
    surroundings=Surroundings(stack=Stack(on_host=True), account=None),
    allowance=Allowance(cpu_millis=1000, memory_bytes=64 * MIB, processes=16),
)
# A node that is merely very busy must pass.
_PATIENCE_S = 120

log = logging.getLogger(__name__)


class Health:
    def __init__(
        self, home: NodeHome, config: Monitoring, backend: Backend, on_change: Callable[[], None]
    ) -> None:
        # By check, why it last failed, or nothing.
        self.findings = dict.fromkeys(("starts", "disk", "program"), "")
        # The node links meanwhile, or a slow program would cost it the tasks that it recovered.
        self.findings["program"] = "its first health check runs" * bool(config.health_program)
        self.problem = self.findings["program"]
        self.ended: Counter[State] = Counter()
        self.starts = Timing()
        self.failed_starts = 0
        self._home, self._config, self._backend, self._on_change = home, config, backend, on_change
        self._failed_in_a_row = 0
        # One of each at a time, since those that hang would pile up.
        self._trial: asyncio.Task[str] | None = None
        self._writing: asyncio.Task[str] | None = None

    async def watch(self) -> None:
        while True:
            if self._config.health_program:
                self._note("program", await self._run_program())
            if self.findings["starts"]:
                await self._try_starting()
            await asyncio.sleep(self._config.health_interval_s)
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(self._write())
            self._note("disk", await _finding(self._writing, "the node's disk does not answer"))

    def on_start(self, took_s: float) -> None:
        self.starts.add(took_s)
        self._failed_in_a_row = 0

    async def judge(self, outcome: Outcome, has_started: bool) -> Outcome:
        """A start that failed through the node's fault is tried elsewhere."""
        if not has_started and outcome.state in (State.BOOT_FAIL, State.NODE_FAIL):
            self.failed_starts += 1
            self._failed_in_a_row += 1
            if 0 < self._config.failed_starts <= self._failed_in_a_row and not self.problem:
                await self._try_starting()
            if self.problem:
                outcome = replace(outcome, state=State.NODE_FAIL)
        return outcome

    async def _try_starting(self) -> None:
        if self._trial is None or self._trial.done():
            self._trial = asyncio.create_task(self._start_own_sandbox())
        cause = await _finding(self._trial, "it hangs")
        if not cause:
            self._failed_in_a_row = 0
        self._note("starts", cause and f"tasks fail to start, as does a trial sandbox: {cause}")

    async def _start_own_sandbox(self) -> str:
        try:
            await self._backend.remove(_TRIAL.name)
            try:
                await (await self._backend.start(_TRIAL)).stop()
            finally:
                with suppress(OSError, DSecError):  # The next trial tries again.
                    await self._backend.remove(_TRIAL.name)
        except (OSError, DSecError) as error:
            return judge_failure(error, started=False).reason
        return ""

    async def _write(self) -> str:
        """A disk that has failed is commonly read-only, or gives errors only when it is synced."""

        def write() -> None:
            with (self._home.path / "health").open("wb", buffering=0) as file:
                file.write(b"written by the health check\n")
                os.fsync(file.fileno())

        try:
            await off_loop(write, None)
        except OSError as error:
            # A full disk is watched for all the time, and must not outlast its cause here.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                return f"the node's disk can't be written: {error.strerror}"
        return ""

    async def _run_program(self) -> str:
        config, variables = self._config, {"DSEC_NODE_NAME": self._home.path.name}
        try:
            await run_hook(config.health_program, variables, config.health_timeout_s)
        except HookFailed as error:
            return f"the health check failed: {error}"
        return ""

    def _note(self, check: str, finding: str) -> None:
        if finding != self.findings[check]:
            log.warning("%s", finding or f"the {check} check passes")
            self.findings[check] = finding
            self.problem = "; ".join(filter(None, self.findings.values()))
            self._on_change()


async def _finding(check: asyncio.Task[str], if_it_hangs: str) -> str:
    done, _ = await asyncio.wait([check], timeout=_PATIENCE_S)
    return check.result() if done else if_it_hangs
