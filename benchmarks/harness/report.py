"""A benchmark's figures, each with its spread and its target, as a table or as JSON."""

import json
import os
import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tabulate import tabulate

from benchmarks.harness.timing import CPU_COUNT
from dsec.units import format_size


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    # Empty if a peer was left out.
    samples: list[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def verdict(self) -> str | None:
        if self.median is None:
            return "not measured"
        if self.at_least is not None:
            return "met" if self.median >= self.at_least else "missed"
        if self.at_most is not None:
            return "met" if self.median <= self.at_most else "missed"
        return None

    def cells(self) -> list[str]:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        low, high = min(self.samples, default=0), max(self.samples, default=0)
        return [
            self.name,
            "" if self.median is None else _number(self.median),
            self.unit,
            f"{_number(low)} to {_number(high)}" if len(self.samples) > 1 else "",
            "".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None),
            self.verdict or "",
        ]


@dataclass
class Report:
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(
        self,
        name: str,
        unit: str,
        samples: Iterable[float],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        self.figures.append(Figure(name, unit, list(samples), at_least, at_most))

    def as_text(self) -> str:
        table = tabulate(
            [figure.cells() for figure in self.figures],
            headers=["", "median", "", "range", "target", ""],
            colalign=["left", "right"],
            disable_numparse=True,
        )
        return "\n".join([table, "", *self.notes, describe_machine()])

    def as_json(self, name: str, options: Mapping[str, object]) -> str:
        figures = [
            {**asdict(figure), "median": figure.median, "verdict": figure.verdict}
            for figure in self.figures
        ]
        run = {"benchmark": name, "options": options, "machine": describe_machine()}
        return json.dumps({**run, "figures": figures, "notes": self.notes}, indent=2)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that each compares samples that were taken close together."""
    return [a / b for a, b in zip(above, below, strict=True)] if above and below else []


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{CPU_COUNT} CPUs ({next(models, platform.machine())}), {format_size(memory_bytes)}, "
        f"Linux {platform.release()}, Python {platform.python_version()}, "
        f"as {'root' if os.geteuid() == 0 else 'an ordinary user'}"
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:#.3g}"
