"""The rules of a live sandbox. Its node answers, to the holder of a ticket."""

from dsec.api.base import Nothing, Report, Route
from dsec.spec import Denials, Name, Record, RuledPaths, Rules


class RuleChange(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each field replaces the one in `Rules`. What is None stays as it is."""

    network: dict[Name, bool] | None = None
    protect: RuledPaths | None = None
    hide: RuledPaths | None = None


class Guarding(Report, frozen=True, kw_only=True):
    rules: Rules
    denials: Denials
    # By which a rule of another sandbox on its node can name it. Empty until it has an interface.
    address: str
    # The bound on its writes, or zero.
    disk_bytes: int


GUARDING = Route("GET", "/v1/sandbox/rules", Nothing, Guarding)
CHANGE_RULES = Route("POST", "/v1/sandbox/rules", RuleChange, Guarding)
