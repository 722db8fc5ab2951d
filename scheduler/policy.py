"""What a site decides about order: its QoS, the weights of a priority, and its projects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dsec.config import Qos

_UNKNOWN_QOS = Qos()


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    qos: Mapping[str, Qos] = field(default_factory=dict)
    # Points for each day of waiting, and for the user who is furthest below a fair share.
    age_per_day: int = 200
    fair_share_weight: int = 10_000
    half_life_s: float = 24 * 3600
    seed: int = 0

    def qos_named(self, name: str) -> Qos:
        """A job outlives the removal of its QoS from the settings."""
        return self.qos.get(name, _UNKNOWN_QOS)

    def victims_of(self, name: str) -> list[str]:
        """Only a lower priority counts, or two QoS could take the same room from each other."""
        qos = self.qos_named(name)
        return [other for other in qos.preempts if self.qos_named(other).priority < qos.priority]


class Project(NamedTuple):
    """A quota bounds the project with all below it. None is no bound."""

    shares: int = 1
    sandboxes: int | None = None
    cpu_millis: int | None = None
    memory_bytes: int | None = None
