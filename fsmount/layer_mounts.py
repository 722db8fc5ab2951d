"""The layers that sandboxes can reach: each mounted once, in the launcher's namespace.

Every sandbox starts by copying that namespace, so only so many stay. One that has started has its
own hold on its layers, and does not notice when they leave.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Literal

from dsec.errors import StorageFailed
from dsec.fsmount.cache import LayerCache
from dsec.fsmount.composition import Composition
from dsec.fsmount.on_demand import SERVER_DIED, OnDemand
from dsec.fsmount.once import Once
from dsec.fsmount.owners import Owners
from dsec.fsmount.unpacking import unpacking_plans
from dsec.plan import Mount, Plan, RunPlan

Way = Literal["file", "loop", "unpacked"]

_TREE, _USERNS = 0, 1
# The platform's layers are a few folders in memory each. Those in use stay, however many.
_MAX_PLATFORM_LAYERS = 256


class LayerMounts:
    def __init__(
        self,
        folder: Path,
        cache: LayerCache,
        on_demand: OnDemand,
        owners: Owners,
        *,
        run: RunPlan,
        most: int,
    ) -> None:
        """It lives as long as the launcher whose `folder` it fills."""
        self._folder = folder
        self._cache = cache
        self._on_demand = on_demand
        # Of the layer server that the mounts lead to.
        self._generation = ""
        self._owners = owners
        self._run = run
        self._most = most
        # The name in `folder` for each digest, the least recently used first.
        self._layers: dict[str, str] = {}
        self._platforms: dict[str, str] = {}
        self._numbers = count()
        self._starting: Counter[str] = Counter()
        self._placing: Once[None] = Once()

    async def try_way(self, way: Way, image: str) -> None:
        """Raises `OSError` unless an image can be mounted so."""
        name = self._new_name()
        try:
            await self._run(self._mounting(image, name, way))
        finally:
            await self._take_away([name])

    async def follow_server(self, generation: str) -> None:
        """Drop the mounts of a layer server that has died."""
        if generation != self._generation:
            self._generation, dead, self._layers = generation, self._layers, {}
            if dead:
                await self._take_away(list(dead.values()))

    @contextmanager
    def starting(self, layers: tuple[str, ...]) -> Iterator[None]:
        """These stay mounted inside the block."""
        self._starting.update(layers)
        try:
            yield
        finally:
            self._starting -= Counter(layers)

    def names(self, composition: Composition) -> dict[str, str] | None:
        """By digest, the platform's first and then the layers from the top. None if one is away."""
        wanted = [(self._platforms, composition.platform_key)]
        wanted += [(self._layers, layer) for layer in composition.mounted]
        if not all(key in placed for placed, key in wanted):
            return None
        for placed, key in wanted:
            placed[key] = placed.pop(key)
        return {key: placed[key] for placed, key in wanted}

    async def place_layer(self, layer: str, way: Way) -> None:
        if layer not in self._layers:
            await self._placing.run(layer, partial(self._mount, layer, way))

    async def place_platform(self, composition: Composition) -> None:
        if (key := composition.platform_key) not in self._platforms:
            await self._placing.run(("platform", key), partial(self._write_platform, composition))

    async def withdraw(self, layer: str) -> None:
        if layer in self._layers:
            await self._take_away([self._layers.pop(layer)])

    async def trim(self) -> None:
        """Layers of live sandboxes go last, since a second mount would not share their memory."""
        is_held = self._cache.is_held
        idle = sorted((layer for layer in self._layers if layer not in self._starting), key=is_held)
        names = [self._layers.pop(key) for key in idle[: max(len(self._layers) - self._most, 0)]]
        unused = [key for key in self._platforms if not is_held(key)]
        excess = max(len(self._platforms) - _MAX_PLATFORM_LAYERS, 0)
        if names := names + [self._platforms.pop(key) for key in islice(unused, excess)]:
            await self._take_away(names)

    def close(self) -> None:
        self._placing.cancel()

    def _new_name(self) -> str:
        return f"l{next(self._numbers):x}"

    async def _mount(self, layer: str, way: Way) -> None:
        shown = None if way == "unpacked" else await self._on_demand.show(layer, way == "loop")
        path, name = shown.path if shown else await self._cache.path(layer), self._new_name()
        try:
            await self._run(self._mounting(path, name, way))
        except OSError as error:
            # Every layer is DSec's own writing, so the fault is the node's.
            await self._take_away([name])
            raise StorageFailed(f"can't mount layer {layer}: {error.strerror}") from None
        if shown and shown.generation != self._generation:
            await self._take_away([name])
            raise StorageFailed(SERVER_DIED)
        self._layers[layer] = name

    def _mounting(self, path: str, name: str, way: Way) -> Plan:
        plan, target = Plan(), f"{self._folder}/{name}"
        if way == "unpacked":
            plan.make_symlink(target, path)
            return plan
        id_map = f"0 {self._owners.first} {self._owners.count}"
        plan.new_userns(_USERNS, "/proc", id_map, id_map)
        plan.make_folder(target)
        plan.mount_image(path, target, by_loop_device=way == "loop")
        plan.clone_tree(_TREE, target, Mount.READ_ONLY, _USERNS)
        plan.unmount(target)
        plan.attach(_TREE, target)
        return plan

    async def _write_platform(self, composition: Composition) -> None:
        name = self._new_name()
        target = os.path.join(self._folder, name)
        for plan in unpacking_plans(composition.platform, target, self._owners):
            await self._run(plan)
        self._platforms[composition.platform_key] = name

    async def _take_away(self, names: list[str]) -> None:
        plan = Plan()
        for name in names:
            plan.unmount(f"{self._folder}/{name}")
            plan.remove_tree(f"{self._folder}/{name}")
        await self._run(plan)
