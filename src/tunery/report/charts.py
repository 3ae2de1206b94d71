"""The geometry of line charts and confusion matrices. The template turns it into SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunery.report.folders import Series

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 50, 344, 10, 176
MOST_POINTS = 150
MOST_DOTS = 30
MOST_MISTAKES = 10
LONGEST_LABEL = 32

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Line:
    run: int
    points: str
    band: str
    """The outline of the lowest and highest values, where a point stands for several steps."""
    dots: list[tuple[float, float, str]]
    last: float


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    missing: int
    """How many values were null or not finite."""


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: int
    end: int

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def number(value: float, digits: int = 4) -> str:
    """A short form that keeps `digits` significant digits: 0.1235, 5e-5, 12.35k."""
    if not math.isfinite(value):
        return "–"
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < size * 1000:
            return f"{value / size:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e15:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):.{digits}g}e{int(exponent)}"
    return f"{value:.{digits}g}"


def line_chart(title: str, series: Mapping[int, Series]) -> Chart:
    """One line for each run, by the run's position on the page."""
    curves, missing = {}, 0
    for run, one in series.items():
        steps, values = np.array(one.steps), np.array(one.values)
        known = np.abs(values) < 1e300  # not NaN, and small enough to add up
        missing += int((~known).sum())
        if known.any():
            curves[run] = steps[known], values[known]
    if not curves:
        return Chart(title, [], [], [], missing)

    last_step = max(max(one.steps[-1] for one in series.values()), 1)
    x, x_step = _Axis(0, last_step, LEFT, RIGHT), max(_round_step(last_step), 1)
    low = min(values.min() for _, values in curves.values())
    high = max(values.max() for _, values in curves.values())
    if high - low <= max(abs(high) * 1e-6, 1e-300):  # a flat line goes in the middle, and zero at the foot
        low, high = low - abs(low) / 2, high + (abs(high) / 2 or 1)
    y_step = _round_step(high - low)
    y_values = [i * y_step for i in range(math.floor(low / y_step), math.ceil(high / y_step) + 1)]
    y = _Axis(y_values[0], y_values[-1], BOTTOM, TOP)
    return Chart(
        title,
        lines=[_line(run, steps, values, x, y) for run, (steps, values) in curves.items()],
        x_ticks=[(x.place(i * x_step), number(i * x_step)) for i in range(int(last_step / x_step) + 1)],
        y_ticks=[(y.place(value), number(value, 7)) for value in y_values],
        missing=missing,
    )


def _round_step(span: float) -> float:
    """The 1, 2 or 5 times a power of ten that cuts `span` into five parts at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= span / 5)


def _line(run: int, steps: Floats, values: Floats, x: _Axis, y: _Axis) -> Line:
    def path(along: Floats, heights: Floats) -> str:
        return " ".join(f"{x.place(a)},{y.place(h)}" for a, h in zip(along, heights, strict=True))

    last, band, dots = float(values[-1]), "", []
    if len(steps) > MOST_POINTS:
        # Means, with a band so that a spike of one step still shows.
        edges = np.linspace(0, len(steps), MOST_POINTS + 1).astype(int)
        starts, sizes = edges[:-1], np.diff(edges)
        lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
        band = f"{path(steps, highs)} {path(steps[::-1], lows[::-1])}"
    elif len(steps) <= MOST_DOTS:
        pairs = zip(steps, values, strict=True)
        dots = [(x.place(step), y.place(value), f"step {step:.0f}: {number(value)}") for step, value in pairs]
    return Line(run, path(steps, values), band, dots, last)


@dataclass(frozen=True)
class Cell:
    row: int
    column: int
    count: int
    share: float
    """Of its row, so that a rare label shows as clearly as a common one."""


@dataclass(frozen=True)
class Matrix:
    labels: list[str]
    cells: list[Cell]
    """Those that are not zero."""
    mistakes: list[Cell]
    size: int
    font: float
    margin: int
    """The space for the labels, above and to the left."""


def matrix(names: list[object], counts: list[list[int]]) -> Matrix:
    """Rows are true labels, and columns predicted ones."""
    labels = [str(name) for name in names]
    cells = [
        Cell(row, column, count, count / total)
        for row, total in enumerate(map(sum, counts))
        for column, count in enumerate(counts[row])
        if count
    ]
    mistakes = sorted((cell for cell in cells if cell.row != cell.column), key=lambda cell: -cell.count)
    size = min(max(520 // max(len(labels), 1), 12), 44)
    font = min(size * 0.78, 13)
    longest = min(max(map(len, labels), default=0), LONGEST_LABEL)
    return Matrix(labels, cells, mistakes[:MOST_MISTAKES], size, font, round(longest * font * 0.6) + 36)
