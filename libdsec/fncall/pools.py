"""Builds a FnCall's code if it needs that, and hands the call to its pool."""

import asyncio
import dataclasses
import math
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from dsec import calls
from dsec.errors import InvalidRequest
from dsec.units import MIB
from libdsec import checks
from libdsec.connections import Connections
from libdsec.fncall.args import DSecFnCallArgs, new_call, pool_key, worker_spec
from libdsec.fncall.pool import Pool
from libdsec.sandbox.command import CommandResult, result_from

# A compiler needs more than a judge gives a program.
_LEAST_BUILD_MEMORY_MB = 1024


class Pools:
    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self._pools: dict[str, Pool] = {}
        # A node says so of the others, the first time.
        self._interpreted = {"python", "shell"}

    async def call(self, args: DSecFnCallArgs) -> CommandResult:
        if isinstance(call := await self._built(args), calls.Result):
            return result_from(call)
        return result_from(await self._pool(args).send(call, calls.Result))

    async def call_many(
        self, args: DSecFnCallArgs, inputs: Iterable[checks.Data]
    ) -> list[CommandResult]:
        if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
            raise InvalidRequest(f"inputs must be a list, not {type(inputs).__name__}")
        if getattr(args, "stdin", None):
            raise InvalidRequest("each of inputs is a standard input, so args must have no stdin")
        stdins = [checks.data(f"inputs[{place}]", each) for place, each in enumerate(inputs)]
        if isinstance(call := await self._built(args), calls.Result):
            return [result_from(call)] * len(stdins)

        async def run(stdin: bytes) -> calls.Result:
            return await self._pool(args).send(replace(call, stdin=stdin), calls.Result)

        try:
            async with asyncio.TaskGroup() as tasks:
                runs = [tasks.create_task(run(stdin)) for stdin in stdins]
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return [result_from(each.result()) for each in runs]

    async def _built(self, args: DSecFnCallArgs) -> calls.FnCall | calls.Result:
        """The call, or how the compiler failed."""
        call = new_call(args)
        if call.language in self._interpreted:
            return call
        build = calls.Build(language=call.language, code=call.code, files=call.files)
        built = await self._pool(_for_building(args)).send(build, calls.Built)
        if built.program is not None:
            return replace(call, code=built.program)
        if built.failure is None:
            self._interpreted.add(call.language)
        return built.failure or call

    def _pool(self, args: DSecFnCallArgs) -> Pool:
        if (pool := self._pools.get(key := pool_key(args))) is None:
            most = args.max_workers
            most = None if most is None else checks.integer("max_workers", most, 1, 100_000)
            forget = partial(self._pools.pop, key)
            pool = self._pools[key] = Pool(self.connections, worker_spec(args), most, forget)
        return pool


def _for_building(args: DSecFnCallArgs) -> DSecFnCallArgs:
    """Other workers, if its own have too little memory, or have GPUs that would stand idle."""
    spec = worker_spec(args)
    is_small = (spec.memory_bytes or math.inf) < _LEAST_BUILD_MEMORY_MB * MIB
    if not (is_small or spec.gres):
        return args
    return dataclasses.replace(
        args,
        memory_limit_mb=_LEAST_BUILD_MEMORY_MB if is_small else args.memory_limit_mb,
        gpus=None,
        gres=None,
        gpu_mode="shared",
        # They may hold the quota that the program needs to run.
        ttl_running_stop=2,
    )
