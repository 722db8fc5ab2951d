"""The events of a full VM's mouse."""

from typing import Any, cast

from dsec.calls import Button, Move
from dsec.errors import InvalidRequest
from libdsec import checks

_MOST_TIMES = 1000


def move(x: object, y: object) -> Move:
    return Move(checks.integer("x", x, 0, 65535), checks.integer("y", y, 0, 65535))


def clicks(button: object, count: object) -> list[Button]:
    if button not in ("left", "middle", "right"):
        raise InvalidRequest(f"button must be 'left', 'middle' or 'right', not {button!r}")
    return _presses(button, checks.integer("count", count, 1, _MOST_TIMES))


def turns(steps: object) -> list[Button]:
    count = checks.integer("steps", steps, -_MOST_TIMES, _MOST_TIMES)
    return _presses("wheel-down" if count > 0 else "wheel-up", abs(count))


def _presses(name: object, count: int) -> list[Button]:
    return [Button(cast(Any, name), is_down) for is_down in (True, False)] * count
