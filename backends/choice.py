"""All of a node's backends as one, which hands each sandbox to that of its kind."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from dsec.backends.container.driver import ContainerBackend, open_containers
from dsec.backends.interface import Sandbox, SandboxSpec, Surroundings
from dsec.backends.vm.driver import Machines
from dsec.config import Config
from dsec.home import NodeHome
from dsec.store.interface import Store


@asynccontextmanager
async def open_backends(
    home: Path, node: NodeHome, settings: Config, store: Store, serves_store: bool = False
) -> AsyncIterator["Backends"]:
    async with open_containers(home, node, settings, store, serves_store) as containers:
        yield Backends(containers, Machines(containers, node, settings))


class Backends:
    """Every virtual machine runs in a container, so most of this is the containers' to answer."""

    def __init__(self, containers: ContainerBackend, machines: Machines) -> None:
        self._containers = containers
        self.machines = machines
        self.stacker = containers.stacker
        self.gateway = containers.gateway
        self.pool = containers.pool

    @property
    def kinds(self) -> tuple[str, ...]:
        return self._containers.kinds + self.machines.kinds

    @property
    def features(self) -> list[str]:
        return self._containers.features + self.machines.features

    @property
    def latency_classes(self) -> str:
        return self._containers.latency_classes

    @property
    def lacks(self) -> list[str]:
        return self._containers.lacks

    async def probe(self) -> None:
        await self._containers.probe()

    async def fetch(self, name: str, surroundings: Surroundings) -> None:
        backend = self.machines if surroundings.boots else self._containers
        await backend.fetch(name, surroundings)

    async def start(self, spec: SandboxSpec) -> Sandbox:
        if spec.surroundings.boots:
            return await self.machines.start(spec)
        return await self._containers.start(spec)

    async def recover(self, name: str, handle: bytes) -> Sandbox:
        container = await self._containers.recover(name, handle)
        return await self.machines.recover(name, container) or container

    async def remove(self, name: str) -> None:
        await self._containers.remove(name)
