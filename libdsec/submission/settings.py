"""The options that were given, each with where it came from, so that an error can point there."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from dsec.errors import DSecError, InvalidRequest
from libdsec.submission.options import long_flag

_Value = TypeVar("_Value")

# In a script, the command line or a call, only one of a pair may be set.
_RIVALS = (
    ("mem", "mem_per_cpu"),
    ("image", "host_job"),
    ("workspace", "host_job"),
    ("toolkit", "host_job"),
    ("cron", "wait"),
    ("cron", "begin"),
)


class Setting(NamedTuple):
    key: str
    value: object
    # Such as "job.sh line 3: ". Empty for the command line and the SDK.
    origin: str = ""

    def __str__(self) -> str:
        return self.origin + long_flag(self.key)


class Settings:
    """What the caller gave, laid over the script's directives."""

    def __init__(self, directives: Iterable[Setting], given: Iterable[Setting]) -> None:
        self._by_key: dict[str, list[Setting]] = {}
        for layer in (list(directives), list(given)):
            self._settle_rivals(layer)
            for setting in layer:
                if setting.key == "no_requeue" and isinstance(setting.value, bool):
                    setting = setting._replace(key="requeue", value=not setting.value)
                elif setting.key == "no_requeue":
                    raise InvalidRequest(f"{setting}: {setting.value!r} is not True or False")
                self._by_key.setdefault(setting.key, []).append(setting)

    def _settle_rivals(self, layer: list[Setting]) -> None:
        chosen = {setting.key: setting for setting in layer if setting.value is not False}
        for pair in _RIVALS:
            for key, rival in (pair, pair[::-1]):
                if key in chosen and rival in chosen:
                    raise InvalidRequest(f"{chosen[key]} and {long_flag(rival)} exclude each other")
                if key in chosen:
                    self._by_key.pop(rival, None)

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def last(self, key: str) -> Setting:
        return self._by_key[key][-1]

    def get(self, key: str, parse: Callable[[Any], _Value]) -> _Value | None:
        """The value that wins. Those that it overrides are not read, so they may be wrong."""
        return _parsed(self.last(key), parse) if key in self else None

    def every(self, key: str, parse: Callable[[Any], list[_Value]]) -> list[_Value]:
        """All the values of an option that repeats, the script's first."""
        return [item for setting in self._by_key.get(key, ()) for item in _parsed(setting, parse)]


def _parsed(setting: Setting, parse: Callable[[Any], _Value]) -> _Value:
    try:
        return parse(setting.value)
    except DSecError as error:
        raise type(error)(f"{setting}: {error}") from None
