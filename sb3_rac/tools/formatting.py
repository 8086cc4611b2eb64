"""Text output of the commands and benchmarks."""

from collections.abc import Iterable, Sequence
from typing import Any


def format_markdown_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def format_probability(value: float, is_sparse: bool) -> str:
    """Return "0" only for an exact zero of a sparse policy: a dense policy's zero is an underflow."""
    return "0" if value == 0 and is_sparse else "<0.001" if value < 0.0005 else f"{value:.3f}"
