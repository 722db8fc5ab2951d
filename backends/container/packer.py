"""Takes snapshots: copies the writable layer out while all is at rest, then makes a layer of it."""

import asyncio
import os
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple
from weakref import WeakValueDictionary

from dsec.backends.container.stillness import Stillness
from dsec.backends.interface import SnapshotSpec
from dsec.backends.packing import Copy, explained, store_copy
from dsec.fsmount.cache import in_thread
from dsec.fsmount.dropping import Rule, rules_for
from dsec.fsmount.overlay import writable_layers
from dsec.fsmount.stacker import Stacker
from dsec.fsmount.trees.model import show_path
from dsec.plan import Plan, RunPlan
from dsec.spec import Stack
from dsec.stacks import Packed

_AT_ONCE = 4
_INDEX, _CONTENTS = 0, 1


class Subject(NamedTuple):
    """The container that is packed."""

    folder: str
    pid: int
    stillness: Stillness


class Packer:
    def __init__(self, stacker: Stacker, run: RunPlan) -> None:
        self._stacker = stacker
        self._run = run
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._busy: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def pack(self, subject: Subject, spec: SnapshotSpec) -> Packed:
        async with self._busy.setdefault(subject.folder, asyncio.Lock()), self._turns:
            fitted, etc = await self._base(spec.stack)
            rules = rules_for(spec.packing, etc, spec.workdir, spec.home)
            with ExitStack() as files:
                try:
                    uppers = writable_layers(subject.folder)
                    copy = [_scratch_file(files, subject.folder) for _ in (_INDEX, _CONTENTS)]
                    await self._copy(subject, spec, rules, uppers, copy)
                except OSError as error:
                    raise explained(error, spec) from None
                made = Copy(copy[_INDEX], copy[_CONTENTS], rules, self._stacker.owners, uppers)
                return await in_thread(partial(store_copy, self._stacker.store, spec, fitted, made))

    async def _base(self, stack: Stack) -> tuple[tuple[str, ...], str]:
        """The layers as they are mounted, since the changes are to those, and where /etc is."""
        if not stack.layers:
            return (), "/etc"
        found = await self._stacker.composition(stack, own_network=True)
        derived = set(found.fitted) - set(stack.layers)
        if derived and not await in_thread(partial(self._stacker.store.claim, derived)):
            found = await self._stacker.composition(stack, own_network=True, fresh=True)
        return found.fitted, show_path(found.etc)

    async def _copy(
        self,
        subject: Subject,
        spec: SnapshotSpec,
        rules: list[Rule],
        uppers: dict[str, str],
        copy: list[IO[bytes]],
    ) -> None:
        plan = Plan()
        for slot, file in enumerate(copy):
            plan.open(slot, file.name, os.O_WRONLY)
            plan.remove_tree(file.name)
        async with subject.stillness.throughout(plan):
            for folder, upper in uppers.items():
                # Only under root can a folder be renamed in place.
                is_privileged = self._stacker.owners.privileged
                plan.copy_out(
                    _INDEX,
                    upper,
                    f"/proc/{subject.pid}/ns/mnt" if is_privileged else "",
                    folder,
                    globs=[rule.glob for rule in rules],
                    most_bytes=spec.most_bytes,
                    most_entries=spec.most_files,
                )
            await self._run(plan)


def _scratch_file(files: ExitStack, folder: str) -> IO[bytes]:
    """It has a name only until the plan has opened it."""
    path = f"{folder}/copy-{os.urandom(8).hex()}"
    file = files.enter_context(open(path, "x+b"))  # noqa: SIM115
    files.callback(lambda: os.path.lexists(path) and os.unlink(path))  # type: ignore[func-returns-value]
    return file
