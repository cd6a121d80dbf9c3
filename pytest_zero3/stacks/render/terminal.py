"""The grid as text."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_zero3.stacks.render.grid import FAIL, PASS, Grid, Kind, Row
from pytest_zero3.stacks.results import StackResult
from pytest_zero3.stacks.text import first_line, plain

_ROWS = 25
_FAILURES = 20


def render(results: Sequence[StackResult], width: int = 100, color: bool = False) -> str:
    grid = Grid(results)
    shown, folded = grid.split(_ROWS)
    lines = []
    labels = [first_line(result.label) for result in results]
    if shown:
        table = _Table(grid, shown, labels, color, words=True)
        if table.width > width:
            numbers = [str(number) for number in range(1, len(results) + 1)]
            table = _Table(grid, shown, numbers, color, words=False)
            labels = [f"{n}. {label}" for n, label in zip(numbers, labels, strict=True)]
        lines += table.lines()
        key = [f"{table.mark(k)} = {k.meaning}" for k in grid.kinds() if not table.is_plain(k)]
        lines += ["", ", ".join(key)] if key else []
    if folded:
        lines.append(f"{len(folded)} {'more ' * bool(shown)}scenarios passed or were skipped.")

    for label, result in zip(labels, results, strict=True):
        versions = [f"{n} {result.imported[n]}" for n in grid.libraries() if n in result.imported]
        details = [*([f"imported {', '.join(versions)}"] if versions else []), *result.notes]
        details += filter(None, [result.problem])
        lines += ["", f"{label}: {result.summary()}", *(f"  {plain(line)}" for line in details)]

    failures = grid.cells(FAIL)
    for cell in failures[:_FAILURES]:
        assert cell.test
        name = first_line(f"{cell.test['nodeid'].rpartition('/')[2]} on {cell.result.label}")
        lines += ["", f"FAIL {name}", f"  {cell.headline()}", f"  {plain(cell.test['command'])}"]
    if len(failures) > _FAILURES:
        lines += ["", f"... and {len(failures) - _FAILURES} more failures; --html shows them all."]
    return "\n".join(lines).strip("\n") + "\n"


class _Table:
    """With `words` the cells are words under the stacks' names; without, single letters."""

    def __init__(
        self, grid: Grid, rows: list[Row], heads: list[str], color: bool, words: bool
    ) -> None:
        self._rows, self._heads, self._color, self._words = rows, heads, color, words
        self._worlds = [grid.world_name(world) for world in grid.worlds]
        self._corner = grid.world_key().partition(":")[0]
        self._cell = max(5 if words else 1, *map(len, self._worlds))
        self._gap = " " if self._cell > 1 else ""
        self._first = max(len(self._corner), *(len(first_line(row.name)) for row in rows))
        self._inner = len(self._gap.join([" " * self._cell] * len(self._worlds)))
        self._widths = [max(self._inner, len(head)) for head in heads]
        self.width = self._first + sum(width + 2 for width in self._widths)

    def is_plain(self, kind: Kind) -> bool:
        return self._words and kind.word == kind.meaning

    def mark(self, kind: Kind | None, width: int = 0) -> str:
        if kind is None:
            return " " * width
        text = kind.word if self._words else "." if kind is PASS else kind.letter
        padding = " " * (width - len(text))
        return (f"\x1b[{kind.ansi}m{text}\x1b[0m" if self._color else text) + padding

    def lines(self) -> list[str]:
        heads = [head.ljust(width) for head, width in zip(self._heads, self._widths, strict=True)]
        lines = ["  ".join([" " * self._first, *heads]).rstrip()]
        if self._corner:
            worlds = [world.ljust(self._cell) for world in self._worlds]
            lines.append(self._line(self._corner, [worlds] * len(heads)))
        for row in self._rows:
            marks = [[self.mark(cell.kind, self._cell) for cell in group] for group in row.cells]
            lines.append(self._line(first_line(row.name), marks))
        return lines

    def _line(self, name: str, groups: list[list[str]]) -> str:
        padded = [
            self._gap.join(group) + " " * (width - self._inner)
            for group, width in zip(groups, self._widths, strict=True)
        ]
        return "  ".join([name.ljust(self._first), *padded]).rstrip()
