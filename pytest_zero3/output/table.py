"""Columns of text for a terminal."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

#: Wide enough that no row is wrapped or cut. The caller decides what fits.
_UNLIMITED = 100_000


def to_lines(texts: Iterable[Text | Table], color: bool = False) -> list[str]:
    """Render rich's texts and tables as lines, with terminal codes only if ``color`` is set."""
    file = io.StringIO()
    console = Console(
        file=file, width=_UNLIMITED, height=1, color_system="standard" if color else None
    )
    for each in texts:
        console.print(each)
    return [line.rstrip() for line in file.getvalue().splitlines()]


def columns(rows: Iterable[Sequence[str | Text]], color: bool = False) -> list[str]:
    """Align the cells, two spaces apart. A string is never read as rich's markup."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in row))
    return to_lines([table], color)
