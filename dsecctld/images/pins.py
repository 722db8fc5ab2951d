"""A task's stack as it was pinned at submission. Parts that are not yet built name their source."""

import hashlib
from collections.abc import Mapping
from typing import Self

from msgspec import msgpack
from msgspec.structs import replace

from dsec.config import Limits
from dsec.spec import HOST_IMAGE, Record, Stack
from dsec.stacks import AnySource, StackNames, Work

HOST_NAMES = StackNames()
HOST_STACK = Stack(on_host=True)

_encode = msgpack.Encoder(order="deterministic").encode


def key_of(work: Work) -> str:
    """Equal for equal work."""
    return hashlib.sha256(_encode(work)).hexdigest()


class Part(Record, frozen=True, kw_only=True):
    """An image, a workspace or a toolkit. It has either a stack or a source."""

    name: str
    stack: Stack | None = None
    source: AnySource | None = None


class Pin(Record, frozen=True, kw_only=True):
    # The image, the workspace if there is one, and the toolkits.
    parts: tuple[Part, ...] = (Part(name=HOST_IMAGE, stack=HOST_STACK),)
    has_workspace: bool = False
    # Why there is no such stack. Its tasks end as BOOT_FAIL.
    error: str = ""

    @property
    def unbuilt(self) -> dict[str, AnySource]:
        return {key_of(part.source): part.source for part in self.parts if part.source}

    @property
    def is_ready(self) -> bool:
        return not self.error and all(part.stack for part in self.parts)

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer for part in self.parts if part.stack for layer in part.stack.layers)

    @property
    def stored(self) -> tuple[str, ...]:
        return tuple(layer for part in self.parts if part.stack for layer in part.stack.stored)

    def with_built(self, built: Mapping[str, Stack], limits: Limits) -> Self:
        """`built` is by `key_of`. Only now may the stack turn out to be too deep."""
        parts = tuple(
            Part(name=part.name, stack=built[key])
            if part.source and (key := key_of(part.source)) in built
            else part
            for part in self.parts
        )
        pin = replace(self, parts=parts)
        if len(pin.layers) <= limits.stack_layers:
            return pin
        return replace(
            pin,
            error=f"the stack on {parts[0].name} has {len(pin.layers)} layers, and the limit is"
            f" {limits.stack_layers} (limits.stack_layers); use fewer toolkits, or a flatter image",
        )

    def stack(self) -> Stack:
        """Of a pin that is ready."""
        image = self.parts[0].stack
        assert image
        workspace = self.parts[1].stack if self.has_workspace else None
        workdir = workspace.workdir if workspace and workspace.workdir != "/" else image.workdir
        # A saved machine would not see the parts that lie over its files.
        machine = image.machine if len(self.parts) == 1 else ()
        name, layers = self.parts[0].name, self.layers
        return replace(image, image=name, layers=layers, workdir=workdir, machine=machine)

    def row(self, job_id: int, number: int) -> dict[str, object]:
        return {"job_id": job_id, "number": number, "ready": self.is_ready, "pin": _encode(self)}


decode_pin = msgpack.Decoder(Pin).decode
