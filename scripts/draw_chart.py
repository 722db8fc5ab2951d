"""Draws `docs/benchmarks.svg` from the Sweeps table of `docs/benchmarks.md`."""

import re
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
TARGET = PAGE.with_suffix(".svg")
COLUMN = "Tasks a second"
TITLE = "No-op tasks a second"

MARGIN, TOP, ROW_HEIGHT, BAR_HEIGHT, LONGEST_BAR, FIGURE_WIDTH = 20, 52, 32, 20, 400, 52
# Wide enough for any common sans-serif at 14 pixels.
CHARACTER_WIDTH = 7.5
# It has a background of its own, since a picture can't know the theme of the page around it.
PAPER, EDGE, INK, OURS, THEIRS = "#ffffff", "#d0d7de", "#1f2328", "#0969da", "#8c959f"


class Bar(NamedTuple):
    label: str
    figure: str

    @property
    def value(self) -> float:
        return float(self.figure.replace(",", ""))


def read_bars(page: str) -> list[Bar]:
    section = page.partition("\n## Sweeps\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n?)+", section, re.MULTILINE):
        header, _, *rows = (
            [re.sub("[`*]", "", cell).strip() for cell in line.split("|")[1:-1]]
            for line in table.splitlines()
        )
        if COLUMN in header:
            return [_bar(row[0], row[header.index(COLUMN)]) for row in rows]
    raise SystemExit(f"{PAGE} has no table with the column {COLUMN!r} under Sweeps")


def _bar(label: str, cell: str) -> Bar:
    if not (figure := re.match(r"\d[\d,]*(\.\d+)?", cell)):
        raise SystemExit(f"{PAGE}: {label} has {cell!r} under {COLUMN!r}, which is no number")
    return Bar(label, figure[0])


def draw(bars: list[Bar]) -> str:
    bars = sorted(bars, key=lambda bar: -bar.value)
    left = MARGIN + round(CHARACTER_WIDTH * max(len(bar.label) for bar in bars))
    width = left + LONGEST_BAR + FIGURE_WIDTH + MARGIN
    height = TOP + ROW_HEIGHT * len(bars) + MARGIN // 2
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="14" fill="{INK}">',
        f"<title>{TITLE}</title>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6"'
        f' fill="{PAPER}" stroke="{EDGE}"/>',
        f'<text x="{MARGIN}" y="32" font-size="16" font-weight="bold">{TITLE}</text>',
    ]
    for row, bar in enumerate(bars):
        top = TOP + ROW_HEIGHT * row
        length = round(LONGEST_BAR * bar.value / bars[0].value)
        colour, weight = (OURS, "bold") if bar.label.startswith("DSec") else (THEIRS, "normal")
        text = f'y="{top + 15}" font-weight="{weight}"'
        lines += [
            f'<text x="{left - 10}" {text} text-anchor="end">{escape(bar.label)}</text>',
            f'<rect x="{left}" y="{top}" width="{length}" height="{BAR_HEIGHT}" fill="{colour}"/>',
            f'<text x="{left + length + 8}" {text}>{bar.figure}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    TARGET.write_text(draw(read_bars(PAGE.read_text())))
