"""An interactive task that is a worker of a pool."""

import msgspec

from dsec import calls
from dsec.backends.fncall.worker import Worker
from dsec.backends.interface import Sandbox
from dsec.dsecslurmd.desk.setting import Defaults
from dsec.dsecslurmd.fncall.pools import Pool
from dsec.dsecslurmd.fncall.runner import Runner
from dsec.dsecslurmd.interactive import InteractiveAttempt
from dsec.dsecslurmd.record import Record
from dsec.dsecslurmd.variables import CALL_VARIABLES
from dsec.link import Outcome
from dsec.states import State


class PoolAttempt(InteractiveAttempt):
    # That is how a pool shrinks.
    _idle_state = State.COMPLETED
    # Once it has started.
    pool: Pool
    _runner: Runner

    @property
    def takes_calls(self) -> bool:
        return self.is_live and not self._is_stopped

    async def serve(self, call: calls.FnCall | calls.Build) -> object:
        with self.idleness:
            if self.has_rested:
                await self.rest().awake(lambda: True)
            async with self.faults.checked():
                if isinstance(call, calls.Build):
                    return await self._runner.build(call)
                return await self._runner.run(call)

    def _defaults(self, sandbox: Sandbox) -> Defaults:
        defaults = super()._defaults(sandbox)
        return defaults._replace(variables=defaults.variables | CALL_VARIABLES | self._spec.env)

    async def _resume(self, sandbox: Sandbox, record: Record) -> Outcome:
        job, pools = self.job.definition, self._node.pools
        setting = self._setting(sandbox)
        self._runner = Runner(
            Worker(sandbox),
            setting,
            self._node.languages,
            self._spec.preload,
            self.start.memory_bytes,
        )
        key = job.user, job.project, msgspec.msgpack.encode((self._spec, self.start.stack))
        self.pool = pools.join(key, self, job.limits.queued_calls)
        try:
            return await super()._resume(sandbox, record)
        finally:
            pools.leave(key, self)

    def _set_timers(self) -> None:
        super()._set_timers()
        self.pool.reconsider()
