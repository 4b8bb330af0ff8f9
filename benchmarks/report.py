"""Rows as a Markdown table and a plot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.sax.saxutils import escape

HEADER = "| measure | result | target | details (ours first) |\n|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    """A speed, which should be at least its target, or a cost, which should be at most that."""

    name: str
    value: float
    target: float | None
    details: str
    is_cost: bool = False
    unit: str = "x"

    @property
    def is_missed(self) -> bool:
        """False if there is no target."""
        return self.target is not None and (self.value > self.target if self.is_cost else self.value < self.target)

    def __str__(self) -> str:
        target = "" if self.target is None else f"{'≤' if self.is_cost else '≥'} {self.target:g}{self.unit}"
        value = f"{self.value:.{2 if self.unit in ('x', '%', '') else 0}f}{self.unit}"
        return f"| {self.name} | {value} | {target}{' **missed**' if self.is_missed else ''} | {self.details} |"


def plot(rows: Sequence[Row]) -> Iterator[str]:
    """The speeds as SVG bars. A grey line marks 1x, and a black tick each target."""
    rows = [row for row in rows if not row.is_cost and row.unit == "x"]
    left, step = 480, 24
    scale, height = 340 / max(max(row.value, row.target or 1) for row in rows), step * len(rows) + 12
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="880" height="{height}" style="font: 13px sans-serif">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    for index, row in enumerate(rows):
        y, end = 8 + step * index, left + scale * max(row.value, row.target or 0)
        colour = "#c60" if row.is_missed else "#37a"
        yield f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(row.name.replace("`", ""))}</text>'
        yield f'<rect x="{left}" y="{y}" width="{scale * row.value:.0f}" height="17" fill="{colour}"/>'
        yield f'<text x="{end + 6:.0f}" y="{y + 13}">{row.value:.2f}x</text>'
        if row.target:
            yield f'<rect x="{left + scale * row.target - 1:.0f}" y="{y - 2}" width="2" height="21"/>'
    yield f'<rect x="{left + scale:.0f}" width="1" height="{height}" fill="#999"/></svg>'
