"""A batch task that runs in a worker, and leaves that to the next task of its job.

Its record is in a folder of its own, and names the worker until it holds the outcome.
"""

import os
from collections.abc import Hashable
from contextlib import suppress

from msgspec.structs import replace

from dsec.backends.agent.messages import Exit, Kind, Spawn
from dsec.backends.fncall.worker import WARMING_S, Worker, as_warm
from dsec.backends.interface import CALL_USER, Sandbox
from dsec.dsecslurmd.attempt import remove_sandbox
from dsec.dsecslurmd.batch import BatchAttempt
from dsec.dsecslurmd.desk.setting import Defaults
from dsec.dsecslurmd.fncall.reserve import Named, new_name
from dsec.dsecslurmd.fncall.runner import without_interpreters_death
from dsec.dsecslurmd.logins import Login
from dsec.dsecslurmd.record import Loan, Record, save_record
from dsec.dsecslurmd.variables import CALL_VARIABLES, task_variables
from dsec.errors import DSecError
from dsec.languages import python_of
from dsec.link import Outcome
from dsec.qos.limits import Usage
from dsec.spec import NO_DENIALS
from dsec.states import OWN_FAILURES, State


class WarmAttempt(BatchAttempt):
    _worker: Worker | None = None
    _record: Record | None = None
    _loan = Loan("")

    @property
    def _kind(self) -> Hashable:
        return self.job, self.allowance, self._gpus

    async def _get_sandbox(self) -> Sandbox | None:
        os.mkdir(self._folder, 0o700)
        while named := self._node.reserve.take(self._kind):
            # Such as one whose layer server has died since.
            if await self._node.backend.stacker.on_demand.failure(named.name) or (
                named.worker.sandbox.guards.fault()
                or named.worker.sandbox.agent.channel.closed.is_set()
            ):
                self._node.reserve.retire(named)
                continue
            self.faults.name, self._worker = named
            return self._worker.sandbox
        self.faults.name = new_name()
        return await super()._get_sandbox()

    def _first_files(self) -> tuple[tuple[str, bytes, int], ...]:
        return ()

    async def _prepare(self, sandbox: Sandbox) -> None:
        worker = self._worker = self._worker or Worker(sandbox)
        self._login = Login(CALL_USER)
        if (python := python_of(self.job.spec.script)) and worker.interpreter != python:
            variables = self._variables(self.job.variables)
            warming = worker.warm_up(python, self.job.spec.preload, variables)
            if not await self._unless_stopped(warming, WARMING_S):
                return
        await worker.clear(super()._first_files())
        await self._stage(sandbox)

    def _defaults(self, sandbox: Sandbox) -> Defaults:
        variables = self._variables(
            self.job.variables | task_variables(self.job.definition, self.start)
        )
        return Defaults(Login(CALL_USER), self.job.workdir, variables)

    def _variables(self, usual: dict[str, str]) -> dict[str, str]:
        own = {name: text for name, text in CALL_VARIABLES.items() if name not in self.job.spec.env}
        return self._with_gpus(usual | own)

    def _new_record(self, sandbox: Sandbox) -> Record:
        is_warm = bool(self._worker and self._worker.interpreter)
        loan = Loan(self.faults.name, is_warm, sandbox.usage().cpu_seconds or 0)
        return replace(super()._new_record(sandbox), loan=loan)

    async def _resume(self, sandbox: Sandbox, record: Record) -> Outcome:
        assert record.loan
        self._record, self._loan = record, record.loan
        return await super()._resume(sandbox, record)

    def _spawn(self, sandbox: Sandbox, argv: tuple[str, ...]) -> Spawn:
        spawn = replace(super()._spawn(sandbox, argv), kind=Kind.CALL)
        if self._loan.is_warm:
            return as_warm(
                spawn, self.job.workdir, argv, task_variables(self.job.definition, self.start)
            )
        return spawn

    def _usage(self, sandbox: Sandbox) -> Usage:
        """The cgroup's peak is that of all the worker's tasks."""
        total_s = sandbox.usage().cpu_seconds
        return Usage(cpu_seconds=total_s and total_s - self._loan.cpu_seconds)

    async def _harvest(self, sandbox: Sandbox, ended: Exit) -> Outcome:
        ended = without_interpreters_death(ended, bool(sandbox.oom_kills().own))
        return await super()._harvest(sandbox, ended)

    def _let_go(self, outcome: Outcome) -> None:
        """A worker goes on only if nothing but the script has happened to it."""
        worker, record = self._worker, self._record
        is_usual = outcome.state is State.COMPLETED or outcome.state in OWN_FAILURES
        is_touched = self._commands or self._rest or self._is_stopped or self.job.spec.foreground
        if not (worker and record and is_usual) or is_touched or self.guard.was_changed:
            return
        if outcome.denials != NO_DENIALS or any(worker.sandbox.oom_kills()):
            return
        with suppress(OSError, DSecError):
            save_record(self._folder, replace(record, outcome=outcome, loan=None))
            self._node.reserve.keep(self._kind, Named(self.faults.name, worker))
            self.sandbox, self.faults.name = None, str(self.id)

    async def _remove(self) -> None:
        if self.faults.name != str(self.id):
            await super()._remove()
        try:
            os.unlink(f"{self._folder}/record")
            os.rmdir(self._folder)
        except OSError:
            await remove_sandbox(self._node.backend, str(self.id))
