"""When a schedule fires: a crontab's five fields, as Debian's cron reads them, in a time zone.

cronsim reckons the times. APScheduler's own cron trigger counts weekdays from Monday, and wants
both day fields to match where cron takes either.
"""

import os
import time
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from dsec.errors import InvalidRequest

_ZONE_PREFIX = "CRON_TZ="
_FIELDS = ("minute", "hour", "day-of-month", "month", "day-of-week")
_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron:
    """Raises `InvalidRequest` for a text that is malformed, or names no time to come."""

    def __init__(self, text: str, time_zone: str) -> None:
        words = text.split()
        if words and words[0].startswith(_ZONE_PREFIX):
            time_zone = words.pop(0).removeprefix(_ZONE_PREFIX)
        self.text = " ".join(words)
        self.time_zone = time_zone
        self._zone = _find_zone(time_zone)
        self._fields = _WORDS.get(self.text.lower(), self.text)
        if len(self._fields.split()) != len(_FIELDS):
            raise self._refusal(
                f"give five fields in quotes ({', '.join(_FIELDS)}), such as '30 2 * * mon-fri',"
                f" or one of {', '.join(_WORDS)}"
            )
        self.next_after(time.time())

    def next_after(self, moment: float) -> float:
        """Both are seconds since the epoch."""
        try:
            for found in CronSim(self._fields, datetime.fromtimestamp(moment, self._zone)):
                # In the hour that repeats when summer time ends, it may name one that has passed.
                if found.timestamp() > moment:
                    return found.timestamp()
        except CronSimError as error:
            raise self._refusal(str(error).lower()) from None
        raise self._refusal("that day never comes")

    def _refusal(self, cause: str) -> InvalidRequest:
        return InvalidRequest(f"{self.text[:100]!r} is no schedule: {cause}")


def local_zone() -> str:
    """The name of this process's time zone. One without a name gets one that `Cron` refuses."""
    from tzlocal import get_localzone_name

    name = os.environ.get("TZ", "").removeprefix(":")
    if name and not name.startswith("/"):
        return name
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        if name := get_localzone_name():
            return name
    return "local time" if time.timezone or time.daylight else "UTC"


def _find_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidRequest(
            f"{name[:100]!r} names no time zone; put one before the schedule,"
            f" as in '{_ZONE_PREFIX}Europe/Paris 0 2 * * *'"
        ) from None
