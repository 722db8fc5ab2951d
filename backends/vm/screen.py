"""A full VM's screen, keyboard and pointer."""

import asyncio
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from dsec.backends.vm.domain import Domain
from dsec.calls import Button, InputEvent, Keys, Move
from dsec.errors import DSecError, InvalidRequest
from dsec.keys import KEYS
from dsec.units import MIB

# An 8K screen.
_MAX_PICTURE_BYTES = 128 * MIB
_PNG = b"\x89PNG\r\n\x1a\n"
_PPM = re.compile(rb"P6\s(\d{1,5})\s(\d{1,5})\s255\s")
_AXIS_END = 0x7FFF
# A keyboard holds 16 bytes, and drops what comes before the guest has taken those.
_HOLD_MS, _KEY_S = 10, 0.03


class Screen:
    def __init__(
        self, domain: Domain, awake: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        self._domain = domain
        self._awake = awake

    async def screenshot(self) -> bytes:
        async with self._awake():
            picture = await self._domain.screenshot(_MAX_PICTURE_BYTES)
        return picture if picture.startswith(_PNG) else await asyncio.to_thread(_as_png, picture)

    async def send(self, events: Sequence[InputEvent]) -> None:
        """Nothing is sent unless all of it can be."""
        async with self._awake():
            has_moves = any(isinstance(event, Move) for event in events)
            size = _size(await self._domain.screenshot(_MAX_PICTURE_BYTES)) if has_moves else (0, 0)
            for name, arguments in [_command(event, size) for event in events]:
                await self._domain.command(name, **arguments)
                await asyncio.sleep(_KEY_S)


def _command(event: InputEvent, size: tuple[int, int]) -> tuple[str, dict[str, object]]:
    match event:
        case Keys():
            for name in set(event.names) - KEYS:
                raise InvalidRequest(f"there is no key {name!r}")
            keys = [{"type": "qcode", "data": name} for name in event.names]
            return "send-key", {"keys": keys, "hold-time": _HOLD_MS}
        case Move():
            if event.x >= size[0] or event.y >= size[1]:
                screen = f"the screen of {size[0]} by {size[1]}"
                raise InvalidRequest(f"({event.x}, {event.y}) is outside {screen}")
            parts = [
                # To the middle of the pixel, so that the guest's rounding keeps it there.
                {"type": "abs", "data": {"axis": axis, "value": int((at + 0.5) * _AXIS_END / end)}}
                for axis, at, end in zip("xy", (event.x, event.y), size, strict=True)
            ]
        case Button():
            parts = [{"type": "btn", "data": {"button": event.name, "down": event.is_down}}]
    return "input-send-event", {"events": parts}


def _size(picture: bytes) -> tuple[int, int]:
    if picture.startswith(_PNG):
        return int.from_bytes(picture[16:20]), int.from_bytes(picture[20:24])
    if not (header := _PPM.match(picture)):
        raise DSecError("the monitor's screenshot is no picture")
    return int(header[1]), int(header[2])


def _as_png(ppm: bytes) -> bytes:
    width, height = _size(ppm)
    row_bytes = 3 * width
    starts = range(len(ppm) - row_bytes * height, len(ppm), row_bytes or 1)
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", width, height, 8, 2),
        b"IDAT": zlib.compress(b"".join(b"\0" + ppm[at : at + row_bytes] for at in starts), 3),
        b"IEND": b"",
    }
    return _PNG + b"".join(
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
        for kind, data in chunks.items()
    )
