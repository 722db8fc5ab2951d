"""The rule for what is flat, and the report that a run's samples come to."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec import Struct

from benchmarks.harness.report import Report
from benchmarks.soak.gauges import Gauges
from benchmarks.soak.tally import Fault

# Three in each third, so that no one sample decides.
MIN_SAMPLES = 9


class Sample(Struct, frozen=True, kw_only=True):
    """Taken at rest, after a round. The counts are from the start of the run."""

    at_s: float
    gauges: Gauges
    restarts: int = 0
    checked: dict[str, int] = {}
    faults: dict[str, int] = {}
    # After the last round, whose restarts would hide what the daemons had gathered.
    is_closing: bool = False


class Quantity(NamedTuple):
    unit: str
    # How much it may grow and still be flat. None is not judged.
    allowance: float | None


QUANTITIES = {
    # Allocators take memory from the kernel a megabyte at a time.
    "memory": Quantity("MB", 2),
    # Pools of connections and of threads grow when a round happens to need more at once.
    "descriptors": Quantity("", 4),
    "threads": Quantity("", 4),
    "mounts": Quantity("", 0),
    "cgroups": Quantity("", 0),
    # One lingers for as long as a cached page is charged to it.
    "dying cgroups": Quantity("", 16),
    # Other clusters move it too, so it can only bound this one's.
    "anyone's dying cgroups": Quantity("", None),
    "processes": Quantity("", 0),
    "files": Quantity("", 0),
    "disk": Quantity("MB", 2),
    # It holds caches, which the kernel keeps for as long as memory is free.
    "kernel memory": Quantity("MB", None),
    # It is meant to grow, until retention and gc take their turn.
    "history": Quantity("MB", None),
}
# What a restart leaves behind would be flat afterwards, so these are also set beside the start.
_ACROSS_RESTARTS = ("cgroups: live", "processes: others", "mounts: host")


def second_half(samples: Sequence[Sample]) -> list[Sample]:
    """Only those since the last restart, so that all are of one life of each daemon."""
    rounds = [sample for sample in samples if not sample.is_closing]
    return [
        sample
        for sample in rounds
        if sample.at_s >= rounds[-1].at_s / 2 and sample.restarts == rounds[-1].restarts
    ]


def ends(samples: Sequence[Sample], gauge: str) -> tuple[float, float]:
    """Its median in the first third of the samples, and in the last."""
    values, third = [sample.gauges.get(gauge, 0) for sample in samples], len(samples) // 3
    return statistics.median_low(values[:third]), statistics.median_low(values[-third:])


def judge(samples: Sequence[Sample]) -> Report:
    report, first, last = Report(), samples[0], samples[-1]
    report.add("Load", "minutes", [last.at_s / 60])
    report.add("Restarts of a daemon", "", [last.restarts])
    for kind, count in sorted(last.checked.items()):
        report.add(f"Checked: {kind}", "", [count])
    for fault in get_args(Fault):
        report.add(f"Results {fault}", "", [last.faults.get(fault, 0)], at_most=0)
    _add_growth(report, samples)
    for gauge in _ACROSS_RESTARTS:
        growth = round(last.gauges.get(gauge, 0) - first.gauges.get(gauge, 0))
        report.add(f"Growth over all restarts: {gauge}", "", [growth], at_most=0)
    return report


def _add_growth(report: Report, samples: Sequence[Sample]) -> None:
    judged = second_half(samples)
    gauges = sorted({gauge for sample in samples for gauge in sample.gauges})
    for name, (unit, allowance) in QUANTITIES.items():
        for gauge in (gauge for gauge in gauges if gauge.startswith(f"{name}: ")):
            if len(judged) < MIN_SAMPLES:
                report.add(f"Growth of {gauge}", unit, [], at_most=allowance)
                continue
            early, late = ends(judged, gauge)
            title = f"Growth of {gauge}, from {early:.{1 if unit else 0}f}"
            growth = round(late - early, 2 if unit else None)
            report.add(title, unit, [growth], at_most=allowance)
    report.notes.append(
        f"Growth is over the {len(judged)} samples of the second half, in which no daemon restarts:"
        " the median of their last third, less that of their first."
        + f" It takes {MIN_SAMPLES} samples."
        * (len(judged) < MIN_SAMPLES)
    )
