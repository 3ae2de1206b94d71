"""The geometry of a confusion matrix. Rows are true labels, columns predicted ones."""

from dataclasses import dataclass
from typing import Any

MOST_MISTAKES = 10
LONGEST_LABEL = 32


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
    """The room for the labels, above and to the left."""


def matrix(names: list[Any], counts: list[list[int]]) -> Matrix:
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
