"""Points in time, written as `sacct` takes them."""

import re
from datetime import date, datetime, time, timedelta

from dsec.errors import InvalidRequest

_NAMED_HOURS = {"today": 0, "midnight": 0, "noon": 12, "fika": 15, "teatime": 16}
_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_RELATIVE = r"now(?:([-+]\d+) ?([a-z]*))?"
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d))? ?(am|pm)?"
_MONTH_FIRST = r"(\d\d)([./]?)(\d\d)(?:\2(\d\d))?(?:-(\d\d?:.+))?"


def parse_moment(text: str, now: datetime) -> datetime:
    """Read `text` in local time, unless it gives a zone. What it leaves out comes from `now`."""
    try:
        return _parse(text.strip().lower(), now.astimezone()).astimezone()
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"{text!r} is not a time; write it like 2025-06-30, 2025-06-30T14:00, 14:00,"
            " 06/30, today or now-2hours"
        ) from None


def _parse(text: str, now: datetime) -> datetime:
    if text in _NAMED_HOURS:
        return datetime.combine(now.date(), time(_NAMED_HOURS[text]))
    if match := re.fullmatch(_RELATIVE, text):
        for unit, unit_s in _UNITS_S.items():
            if unit.startswith(match[2] or ""):
                return now + timedelta(seconds=int(match[1] or 0) * unit_s)
    if re.fullmatch(_CLOCK, text):
        return datetime.combine(now.date(), _clock(text))
    if match := re.fullmatch(_MONTH_FIRST, text):
        day = date(2000 + int(match[4]) if match[4] else now.year, int(match[1]), int(match[3]))
        return datetime.combine(day, _clock(match[5] or "0:00"))
    return datetime.fromisoformat(text.upper())


def _clock(text: str) -> time:
    match = re.fullmatch(_CLOCK, text)
    if not match or (match[4] and int(match[1]) > 12):
        raise ValueError(text)
    hour = int(match[1])
    if match[4]:
        hour = hour % 12 + (12 if match[4] == "pm" else 0)
    return time(hour, int(match[2]), int(match[3] or 0))
