"""Asks for sandboxes, waits for them, and withdraws those that nobody waits for any longer."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import msgspec

from dsec import api
from dsec.errors import DSecError, from_code
from dsec.spec import InteractiveSpec
from dsec.units import MIB
from libdsec.control.merging import Merger
from libdsec.control.readiness import Readiness, Ready
from libdsec.control.tasks import TaskKey, Tasks, key_of
from libdsec.errors import StartTimeout, ended, start_timeout
from libdsec.stacks.threaded import StackSender
from libdsec.transport.asynchronous import AsyncConnection

# What one merged request holds at most.
_SANDBOXES_PER_REQUEST = 4096
_SPEC_BYTES_PER_REQUEST = 8 * MIB
# How long a caller that gives up waits for the controller to confirm. The rest goes on behind it.
_WITHDRAWAL_WAIT_S = 10.0
_REASON_WAIT_S = 2.0


@dataclass(eq=False, slots=True)
class _Order:
    """One wanted sandbox, until it is handed to a caller or withdrawn."""

    spec: bytes
    key: str
    outcome: Ready = field(default_factory=asyncio.Future)
    # The controller's answer, from the time that the request leaves.
    created: asyncio.Future[api.Created | DSecError] | None = None
    task: TaskKey | None = None
    callers: int = 1
    handed_out: bool = False
    ready: Ready | None = None


class Creator:
    def __init__(
        self, controller: AsyncConnection, tasks: Tasks, readiness: Readiness, stacks: StackSender
    ) -> None:
        self._controller = controller
        self._tasks = tasks
        self._readiness = readiness
        self._stacks = stacks
        self._merger = Merger(self._send_merged)
        self._open: set[_Order] = set()
        # Concurrent calls with one key share an order, so that none withdraws another's sandbox.
        self._by_key: dict[str, _Order] = {}
        self._withdrawing: dict[str, asyncio.Task[None]] = {}
        self._background: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        orders = list(self._open)
        for order in orders:
            _settle(order, DSecError("the client is closed"))
        self._withdraw(orders)
        if self._background:
            await asyncio.wait(self._background, timeout=_WITHDRAWAL_WAIT_S)
        for task in self._background:
            task.cancel()
        await self._merger.aclose()
        await asyncio.gather(*self._background, return_exceptions=True)

    async def create(self, spec: bytes, key: str, timeout_s: float | None) -> api.SandboxInfo:
        await self._await_withdrawals([key])
        if order := self._by_key.get(key):
            order.callers += 1
        else:
            order = self._new_order(spec, key)
            weight = max(1 / _SANDBOXES_PER_REQUEST, len(spec) / _SPEC_BYTES_PER_REQUEST)
            self._merger.queue(order, weight).add_done_callback(partial(_fail_unsent, order))
        try:
            await asyncio.wait([order.outcome], timeout=timeout_s)
            if not order.outcome.done():
                raise await self._timed_out([order], timeout_s)
            return _hand_out(order)
        finally:
            await self._leave([order])

    async def create_array(
        self, wanted: Sequence[tuple[bytes, str]], timeout_s: float | None, group_size: int = 1
    ) -> AsyncGenerator[tuple[int, api.SandboxInfo]]:
        """Each that starts, with its place in `wanted`. The first failure is raised after them.

        A group comes once all of it has started. If one of it fails, the others are withdrawn.
        """
        loop = asyncio.get_running_loop()
        deadline = None if timeout_s is None else loop.time() + timeout_s
        await self._await_withdrawals(key for _, key in wanted)
        orders, fresh = [], []
        settled: asyncio.Queue[int] = asyncio.Queue()
        for place, (spec, key) in enumerate(wanted):
            if order := self._by_key.get(key):
                order.callers += 1
            else:
                fresh.append(order := self._new_order(spec, key))
            order.outcome.add_done_callback(partial(_report, settled, place))
            orders.append(order)
        left = dict(enumerate(orders))
        unready = [group_size] * (len(orders) // group_size)
        failed: list[_Order] = []
        failure: DSecError | None = None
        try:
            self._spawn(self._send(fresh, together=True, group_size=group_size))
            while left:
                try:
                    async with asyncio.timeout_at(deadline):
                        place = await settled.get()
                except TimeoutError:
                    if late := [order for order in left.values() if not order.outcome.done()]:
                        raise await self._timed_out(late, timeout_s) from failure
                    place = await settled.get()
                if place not in left:
                    continue
                group = place // group_size
                members = range(group * group_size, (group + 1) * group_size)
                if error := _failure(orders[place]):
                    failure = failure or error
                    failed.append(left.pop(place))
                    await self._leave([left.pop(member) for member in members if member != place])
                    continue
                unready[group] -= 1
                for member in () if unready[group] else members:
                    info = _hand_out(orders[member])
                    await self._leave([left.pop(member)])
                    yield member, info
            if failure:
                raise failure
        finally:
            await self._leave([*left.values(), *failed])

    def _new_order(self, spec: bytes, key: str) -> _Order:
        order = _Order(spec, key)
        self._open.add(order)
        if key:
            self._by_key[key] = order
        return order

    async def _await_withdrawals(self, keys: Iterable[str]) -> None:
        """Or the key would find the task that is about to be withdrawn."""
        if earlier := {self._withdrawing[key] for key in keys if key in self._withdrawing}:
            await asyncio.wait(earlier, timeout=_WITHDRAWAL_WAIT_S)

    async def _send_merged(self, orders: list[_Order]) -> list[None]:
        await self._send(orders, together=False)
        return [None] * len(orders)

    async def _send(self, orders: list[_Order], *, together: bool, group_size: int = 1) -> None:
        if not (orders := [order for order in orders if order in self._open]):
            return
        places: dict[bytes, int] = {}
        wanted = []
        for order in orders:
            order.created = asyncio.Future()
            place = places.setdefault(order.spec, len(places))
            wanted.append(api.WantedSandbox(spec=place, key=order.key))
        specs = [msgspec.json.decode(spec, type=InteractiveSpec) for spec in places]
        answers: Sequence[api.Created | DSecError]
        answers = [DSecError("the client is closed")] * len(orders)
        try:
            logins = await self._stacks.logins(spec.image for spec in specs)
            request = api.Creation(
                specs=specs,
                sandboxes=wanted,
                together=together,
                group_size=group_size,
                credentials=logins,
            )
            answers = await self._controller.call(api.CREATE, request)
        except DSecError as error:
            answers = [error] * len(orders)
        finally:
            for place, order in enumerate(orders):
                self._on_created(order, answers[place])

    def _on_created(self, order: _Order, answer: api.Created | DSecError) -> None:
        assert order.created
        order.created.set_result(answer)
        if isinstance(answer, DSecError):
            _settle(order, answer)
        elif answer.error:
            _settle(order, from_code(answer.error.code, answer.error.message))
        else:
            order.task = key_of(answer.id)
            if order in self._open:
                order.ready = self._readiness.watch(order.task)
                order.ready.add_done_callback(lambda ready: _settle(order, ready.result()))

    async def _timed_out(self, orders: list[_Order], timeout_s: float | None) -> StartTimeout:
        info = None
        if task := orders[0].task:
            with suppress(TimeoutError, DSecError):
                async with asyncio.timeout(_REASON_WAIT_S):
                    info = await self._tasks.look_up(task)
        return start_timeout(info, len(orders), timeout_s)

    async def _leave(self, orders: Iterable[_Order]) -> None:
        unwanted = []
        for order in orders:
            order.callers -= 1
            if not order.callers:
                unwanted.append(order)
        if withdrawal := self._withdraw(unwanted):
            await asyncio.wait([withdrawal], timeout=_WITHDRAWAL_WAIT_S)

    def _withdraw(self, orders: list[_Order]) -> asyncio.Task[None] | None:
        """Close these orders, and stop the tasks that they made and nobody was given."""
        orders = [order for order in orders if order in self._open]
        for order in orders:
            self._open.remove(order)
            self._by_key.pop(order.key, None)
            if order.task and order.ready:
                self._readiness.forget(order.task, order.ready)
        if not (orders := [order for order in orders if order.created and not order.handed_out]):
            return None
        withdrawal = self._spawn(self._stop(orders))
        self._withdrawing |= {order.key: withdrawal for order in orders if order.key}
        return withdrawal

    async def _stop(self, orders: list[_Order]) -> None:
        try:
            answers = [await asyncio.shield(order.created) for order in orders if order.created]
            made = [a for a in answers if isinstance(a, api.Created) and a.id and not a.existed]
            # If the controller stays away, the idle timeout is what ends them.
            with suppress(DSecError):
                await self._tasks.stop(*(key_of(created.id) for created in made))
        finally:
            for order in orders:
                self._withdrawing.pop(order.key, None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task


def _settle(order: _Order, outcome: api.SandboxInfo | DSecError) -> None:
    if not order.outcome.done():
        order.outcome.set_result(outcome)


def _fail_unsent(order: _Order, sent: asyncio.Future[DSecError | None]) -> None:
    if error := sent.result():
        _settle(order, error)


def _report(settled: asyncio.Queue[int], place: int, _: object) -> None:
    settled.put_nowait(place)


def _failure(order: _Order) -> DSecError | None:
    outcome = order.outcome.result()
    if isinstance(outcome, DSecError):
        return copy.copy(outcome)
    return ended(outcome) if outcome.state.is_final and not outcome.started else None


def _hand_out(order: _Order) -> api.SandboxInfo:
    if error := _failure(order):
        raise error
    order.handed_out = True
    return cast(api.SandboxInfo, order.outcome.result())
