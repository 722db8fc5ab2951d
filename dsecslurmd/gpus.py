"""Which attempts have which GPUs.

The scheduler only counts them. So one that is to have a GPU to itself may find sharers on each:
it then claims those with the fewest, and waits for them to leave.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from dsec.backends.gpus import Hardware
from dsec.errors import Unsupported
from dsec.ids import AttemptId
from dsec.spec import is_gpu


@dataclass(eq=False)
class _Card:
    device: str
    gres: str
    sharers: set[AttemptId] = field(default_factory=set)
    owner: AttemptId | None = None


class Gpus:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._cards = [_Card(*gpu) for gpu in hardware.gpus]
        self._freed = asyncio.Event()

    async def claim(
        self, attempt: AttemptId, gres: Mapping[str, int], exclusive: bool
    ) -> tuple[str, ...]:
        """Their devices. Call `release` in the end, even if this is cancelled."""
        # Those with a type first, since the others can take any.
        wanted = sorted(((name, n) for name, n in gres.items() if is_gpu(name)), reverse=True)
        if self._choose(wanted, self._cards) is None:
            raise Unsupported("this node no longer has the GPUs that the task asks for")
        while True:
            # It chooses anew each time, since others than those it claimed may have emptied.
            for card in self._cards:
                card.owner = None if card.owner == attempt else card.owner
            if cards := self._choose(wanted, [card for card in self._cards if not card.owner]):
                devices = tuple(card.device for card in self._cards if card in cards)
                self.hold(attempt, devices, exclusive)
                if not (exclusive and any(card.sharers for card in cards)):
                    return devices
            await self._freed.wait()

    def hold(self, attempt: AttemptId, devices: tuple[str, ...], exclusive: bool) -> None:
        for card in (card for card in self._cards if card.device in devices):
            if exclusive:
                card.owner = attempt
            else:
                card.sharers.add(attempt)

    def release(self, attempt: AttemptId) -> None:
        for card in self._cards:
            card.sharers.discard(attempt)
            card.owner = None if card.owner == attempt else card.owner
        self._freed.set()
        self._freed = asyncio.Event()

    @staticmethod
    def _choose(wanted: list[tuple[str, int]], cards: list[_Card]) -> list[_Card] | None:
        chosen: list[_Card] = []
        for name, count in wanted:
            fitting = [card for card in cards if name in ("gpu", card.gres) and card not in chosen]
            if len(fitting) < count:
                return None
            chosen += sorted(fitting, key=lambda card: len(card.sharers))[:count]
        return chosen
