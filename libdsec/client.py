"""The way into a cluster from Python."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Self, Unpack

from dsec import api
from dsec.errors import InvalidRequest, NotFound
from dsec.ids import parse_selectors
from libdsec import caller, checks
from libdsec.connections import Connections
from libdsec.control.tasks import Action
from libdsec.errors import ended, start_timeout
from libdsec.fncall.args import DSecFnCallArgs
from libdsec.fncall.pools import Pools
from libdsec.job import Job
from libdsec.run_args import (
    DSecContainerRunArgs,
    DSecMicroVMRunArgs,
    DSecVMRunArgs,
    encode_spec,
    new_spec,
    of_kind,
)
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.command import CommandResult
from libdsec.sandbox.sandbox import Sandbox
from libdsec.submission import SubmitOptions
from libdsec.submission.build import prepare
from libdsec.submission.options import check_keywords
from libdsec.submission.scheduling import on_schedule
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import find_endpoint


class DSecClient:
    """A client of the cluster at `url`; by default, of the one that the commands would use.

    Use it as a context manager, or between `open()` and `close()`.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._endpoint = find_endpoint(url, token)
        self._open: Connections | None = None
        self._own_pools: Pools | None = None

    @property
    def url(self) -> str:
        return self._endpoint.url

    async def open(self) -> None:
        """Connect, or raise `Unavailable` if no cluster is there."""
        if self._open is None:
            self._open = Connections(self._endpoint)
        try:
            await self._controller().call(api.HEALTH, api.HealthQuery())
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Disconnect. Jobs and sandboxes go on; those still being created are withdrawn."""
        if self._open:
            connections, self._open = self._connections(), None
            await connections.aclose()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run_container(
        self,
        args: DSecContainerRunArgs | None = None,
        timeout: float | None = None,
        *,
        key: str | None = None,
    ) -> Sandbox:
        """Wait in the queue for a sandbox. The same `key` again returns the same one.

        After `timeout` seconds this raises `StartTimeout`. That, or a cancel, withdraws the task.
        """
        key, timeout_s = "" if key is None else checks.key(key), checks.timeout_s(timeout)
        (spec,) = await self._specs([DSecContainerRunArgs() if args is None else args])
        info = await self._connections().creator.create(spec, key, timeout_s)
        return Sandbox(Channel(self._connections, info), info, 0)

    async def run_microvm(
        self,
        args: DSecMicroVMRunArgs | None = None,
        timeout: float | None = None,
        *,
        key: str | None = None,
    ) -> Sandbox:
        """As `run_container`, for a microVM. `run_containers` takes these args too."""
        return await self.run_container(of_kind(args, DSecMicroVMRunArgs), timeout, key=key)

    async def run_vm(
        self, args: DSecVMRunArgs, timeout: float | None = None, *, key: str | None = None
    ) -> Sandbox:
        """As `run_container`, for a full VM. `run_containers` takes these args too."""
        return await self.run_container(of_kind(args, DSecVMRunArgs), timeout, key=key)

    async def run_containers(
        self,
        args: DSecContainerRunArgs | Iterable[DSecContainerRunArgs] | None = None,
        count: int | None = None,
        *,
        timeout: float | None = None,
        key: str | None = None,
        group_size: int = 1,
    ) -> AsyncGenerator[Sandbox]:
        """One array job, of `count` like sandboxes or of one for each of `args`.

        Yields each as it becomes ready. If one fails to start, that is raised after the rest have
        come. Those not yet yielded are withdrawn when the loop is left or `timeout` runs out.
        Each sandbox has the key `KEY/INDEX`. Each run of `group_size` starts whole or not at all,
        and is yielded in a row.
        """
        if isinstance(args, Iterable):
            if count is not None:
                raise InvalidRequest("give one args and a count, or a list of args, not both")
            specs = await self._specs(args)
        else:
            count = checks.integer("count", count, 0, api.MAX_CREATION_SANDBOXES)
            specs = await self._specs([DSecContainerRunArgs() if args is None else args]) * count
        size = checks.integer("group_size", group_size, 1, api.MAX_CREATION_SANDBOXES)
        if len(specs) % size:
            raise InvalidRequest(f"{len(specs):,} sandboxes don't divide into groups of {size:,}")
        prefix = None if key is None else checks.key(key)
        wanted = [(spec, f"{prefix}/{at}" if prefix else "") for at, spec in enumerate(specs)]
        creator, timeout_s = self._connections().creator, checks.timeout_s(timeout)
        async with aclosing(creator.create_array(wanted, timeout_s, size)) as started:
            async for place, info in started:
                yield Sandbox(Channel(self._connections, info), info, place)

    async def call(self, args: DSecFnCallArgs) -> CommandResult:
        """Run a short program in a clean worker of a pool, which grows and shrinks by itself.

        Nothing of it is kept or recorded. If its worker is lost, it runs again in another.
        """
        return await self._pools().call(args)

    async def call_many(
        self, args: DSecFnCallArgs, inputs: Iterable[checks.Data]
    ) -> list[CommandResult]:
        """Compile once, and `call` with each of `inputs` as its standard input.

        The results are in their order. If the code does not compile, each says so.
        """
        return await self._pools().call_many(args, inputs)

    async def attach(self, id: str | int, timeout: float | None = None) -> Sandbox:  # noqa: A002
        """The sandbox of an interactive or a batch task, waiting for it if it is still queued.

        Raises `SandboxEnded` if it has ended. After `timeout` seconds this raises `StartTimeout`,
        and the task stays queued. Attaching does not wake one that is paused.
        """
        timeout_s = checks.timeout_s(timeout)
        info = await self._find_task(str(id))
        if not (info.ticket or info.state.is_final):
            connections, task = self._connections(), (info.job_id, info.index)
            try:
                async with asyncio.timeout(timeout_s):
                    info = await connections.readiness.wait(task)
            except TimeoutError:
                raise start_timeout(info, 1, timeout_s) from None
        if info.state.is_final:
            raise ended(info)
        return Sandbox(Channel(self._connections, info), info, info.index, may_be_batch=True)

    async def list_sandboxes(
        self, name: str | None = None, labels: Mapping[str, str] | None = None
    ) -> list[Sandbox]:
        """The interactive tasks that have not ended, with this name and all of these labels.

        A call to one that still waits in the queue waits with it.
        """
        query = api.SandboxQuery(names=_names(name), labels=_labels(labels))
        found = await self._connections().tasks.find(query)
        return [Sandbox(Channel(self._connections, info), info, info.index) for info in found]

    async def stop(
        self,
        *sandboxes: Sandbox | str | Iterable[Sandbox | str],
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Stop the interactive tasks that match all that is given, and return how many.

        Takes sandboxes and ids, alone or in lists. With nothing to match by, it refuses.
        """
        return await self._steer("stop", sandboxes, name, labels)

    async def pause(
        self,
        *sandboxes: Sandbox | str | Iterable[Sandbox | str],
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Pause the started tasks that match, as for `stop`, and return how many are now paused.

        Batch tasks match too. On return they are frozen.
        """
        return await self._steer("pause", sandboxes, name, labels)

    async def resume(
        self,
        *sandboxes: Sandbox | str | Iterable[Sandbox | str],
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Wake the started tasks that match, as for `pause`, and return how many now run.

        Those that were preempted are left to the scheduler; one named alone raises `Conflict`.
        """
        return await self._steer("resume", sandboxes, name, labels)

    async def submit(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Queue a job as `dsub` does. On return it is on the controller's disk."""
        controller = self._controller()
        submission, cron = await _build_submission(self._connections(), script, args, options)
        if cron:
            raise InvalidRequest("cron makes no job to return; call schedule() for that")
        if submission.test_only:
            raise InvalidRequest("test_only makes no job to return; call check() for that")
        submitted = await controller.call(api.SUBMIT, submission)
        assert submitted.job_id is not None
        return self.job(submitted.job_id)

    async def check(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> int:
        """`dsub --test-only`: raise what `submit` would, or return the number of tasks."""
        controller = self._controller()
        options["test_only"] = True
        submission, cron = await _build_submission(self._connections(), script, args, options)
        if cron:
            schedule = await controller.call(api.ADD_SCHEDULE, on_schedule(submission, cron))
            return schedule.task_count
        return (await controller.call(api.SUBMIT, submission)).task_count

    async def schedule(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> api.ScheduleInfo:
        """`dsub --cron`: have the cluster submit the job at each time that `cron` names."""
        controller = self._controller()
        submission, cron = await _build_submission(self._connections(), script, args, options)
        if not cron:
            raise InvalidRequest("say when, as in cron='0 3 * * *'")
        return await controller.call(api.ADD_SCHEDULE, on_schedule(submission, cron))

    async def list_schedules(self) -> list[api.ScheduleInfo]:
        return await self._controller().call(api.SCHEDULES, api.Nothing())

    async def remove_schedule(self, id: int) -> None:  # noqa: A002
        """The jobs that it has submitted go on."""
        schedule = api.ScheduleRef(schedule_id=checks.integer("id", id, 0, 2**53))
        await self._controller().call(api.REMOVE_SCHEDULE, schedule)

    def job(self, id: int | str) -> Job:  # noqa: A002
        """The job with this id, whoever submitted it. It is not looked up until it is used."""
        if not (str(id).isascii() and str(id).isdecimal()):
            raise InvalidRequest(f"{id!r} is not a job's id; write it like 12")
        return Job(int(id), self._controller)

    async def _steer(
        self,
        action: Action,
        sandboxes: tuple[object, ...],
        name: str | None,
        labels: Mapping[str, str] | None,
    ) -> int:
        steering = api.Steering(
            action=action, ids=_ids(sandboxes), names=_names(name), labels=_labels(labels)
        )
        if sandboxes and not steering.ids:
            return 0
        if not (steering.ids or steering.names or steering.labels):
            raise InvalidRequest(f"say which sandboxes to {action}: give them, a name or labels")
        return (await self._controller().call(api.STEER, steering)).task_count

    async def _specs(self, wanted: Iterable[DSecContainerRunArgs]) -> list[bytes]:
        specs = [new_spec(args) for args in wanted]
        return [encode_spec(spec) for spec in await self._connections().stacks.specs(specs)]

    async def _find_task(self, task_id: str) -> api.SandboxInfo:
        (job_id, indices), *more = parse_selectors(task_id)
        if more or (indices is not None and len(indices) != 1):
            raise InvalidRequest(f"{task_id!r} is not one task's id; write it like 12 or 12_3")
        query = api.SandboxQuery(ids=(f"{job_id}_{indices.first if indices else 0}",))
        found = await self._connections().tasks.find(query)
        if indices is None and not (found and found[0].id == str(job_id)):
            raise InvalidRequest(f"job {job_id} is an array; name one task, as in {job_id}_3")
        if not found:
            raise NotFound(f"there is no task {task_id}")
        return found[0]

    def _pools(self) -> Pools:
        connections = self._connections()
        if self._own_pools is None or self._own_pools.connections is not connections:
            self._own_pools = Pools(connections)
        return self._own_pools

    def _controller(self) -> AsyncConnection:
        return self._connections().controller

    def _connections(self) -> Connections:
        if self._open is None:
            raise InvalidRequest("the client is not open; call its open(), or use it in a `with`")
        if self._open.loop is not asyncio.get_running_loop():
            if self._open.pid == os.getpid() and not self._open.loop.is_closed():
                raise InvalidRequest("the client belongs to the event loop that opened it")
            self._open = Connections(self._endpoint)  # After a fork, or in a later loop.
        return self._open


async def _build_submission(
    connections: Connections,
    script: str | os.PathLike[str] | None,
    args: Sequence[str],
    options: SubmitOptions,
) -> tuple[api.Submission, str | None]:
    check_keywords(options)
    notes: list[str] = []
    prepared = await asyncio.to_thread(prepare, script, args, options, notes.append)
    submission = await connections.stacks.submission(prepared.submission, notes.append)
    for note in notes:
        caller.warn(note, stacklevel=3)
    return submission, prepared.cron


def _names(name: str | None) -> tuple[str, ...]:
    return () if name is None else (checks.word("name", name),)


def _labels(labels: Mapping[str, str] | None) -> tuple[str, ...]:
    return tuple(f"{name}={value}" for name, value in checks.pairs("labels", labels or {}).items())


def _ids(sandboxes: Iterable[object]) -> tuple[str, ...]:
    ids: list[str] = []
    for each in sandboxes:
        if isinstance(each, Iterable) and not isinstance(each, str | bytes | Mapping):
            ids += _ids(each)
        else:  # By its `id`, so that the blocking twin's sandboxes serve too.
            ids.append(checks.word("a sandbox's id", getattr(each, "id", each)))
    return tuple(ids)
