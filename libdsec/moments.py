"""Points in time, written as `sacct` and `sbatch --begin` take them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from dsec.errors import InvalidRequest

_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_NAMED_DAYS = {"today": 0, "tomorrow": 1}
_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_RELATIVE = r"now *(?:([-+]) *(\d+) *([a-z]*))?"
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d))? *(am|pm)?"
_MONTH_FIRST = r"(\d\d)([./]?)(\d\d)(?:\2(\d\d))?"
# Slurm takes the day and the time of day in either order.
_TIME_OF_DAY = rf"(?:^|[- t]+)({_CLOCK}|{'|'.join(_NAMED_HOURS)})(?:$|[- ]+)"


def parse_moment(text: str, now: datetime, *, ahead: bool = False) -> datetime:
    """Read `text` in local time, unless it gives a zone. What it leaves out comes from `now`.

    With `ahead`, a time with no day and a day with no year are the next such.
    """
    try:
        return _parse(text.strip().lower(), now.astimezone(), ahead).astimezone()
    except (ValueError, OverflowError, OSError):
        relative = "tomorrow or now+2hours" if ahead else "today or now-2hours"
        raise InvalidRequest(
            f"{text!r} is not a time; write it like 2025-06-30, 2025-06-30T14:00, 14:00,"
            f" 06/30, {relative}"
        ) from None


def _parse(text: str, now: datetime, ahead: bool) -> datetime:
    if match := re.fullmatch(_RELATIVE, text):
        for unit, unit_s in _UNITS_S.items():
            if unit.startswith(match[3] or ""):
                return now + timedelta(seconds=int(match[1] + match[2] if match[1] else 0) * unit_s)
    if match := re.fullmatch(r"uts(\d+)", text):
        return datetime.fromtimestamp(int(match[1]), UTC)
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    found = re.search(_TIME_OF_DAY, text)
    clock = _clock(found[1]) if found else time()
    day = text[: found.start()] + text[found.end() :] if found else text
    today, wall_clock = now.date(), now.replace(tzinfo=None)
    if found and not day:
        moment = datetime.combine(today, clock)
        return moment + timedelta(days=1) if ahead and moment <= wall_clock else moment
    if day in _NAMED_DAYS:
        return datetime.combine(today + timedelta(days=_NAMED_DAYS[day]), clock)
    if match := re.fullmatch(_MONTH_FIRST, day):
        month_day = int(match[1]), int(match[3])
        is_past = (*month_day, clock) <= (today.month, today.day, wall_clock.time())
        year = 2000 + int(match[4]) if match[4] else today.year + (ahead and is_past)
        return datetime.combine(date(year, *month_day), clock)
    return datetime.combine(date.fromisoformat(day), clock)


def _clock(text: str) -> time:
    if text in _NAMED_HOURS:
        return time(_NAMED_HOURS[text])
    match = re.fullmatch(_CLOCK, text)
    if not match or (match[4] and int(match[1]) > 12):
        raise ValueError(text)
    hour = int(match[1])
    if match[4]:
        hour = hour % 12 + (12 if match[4] == "pm" else 0)
    return time(hour, int(match[2]), int(match[3] or 0))
