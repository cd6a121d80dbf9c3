"""The grid as text."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from pytest_zero3.matrix.grid import FAIL, PASS, Grid, Mark, Row
from pytest_zero3.matrix.results import StackResult
from pytest_zero3.output.table import columns, to_lines
from pytest_zero3.output.text import first_line, plain

_ROWS = 25
_FAILURES = 20


def render(results: Sequence[StackResult], width: int = 100, color: bool = False) -> str:
    """Render the grid, each stack's summary and the failures.

    Cells are words. If those do not fit in ``width``, they are letters and the stacks are numbered.
    """
    grid = Grid(results)
    shown, folded = grid.split(_ROWS)
    lines = []
    heads = labels = [first_line(result.label) for result in results]
    if shown:
        words = all(
            Text(line).cell_len <= width for line in columns(_rows(grid, shown, heads, True))
        )
        if not words:
            heads = [str(number) for number in range(1, len(results) + 1)]
            labels = [f"{n}. {label}" for n, label in zip(heads, labels, strict=True)]
        lines += columns(_rows(grid, shown, heads, words), color)
        unclear = [mark for mark in grid.marks() if not words or mark.word != mark.meaning]
        if key := [Text.assemble(_sign(mark, words), f" = {mark.meaning}") for mark in unclear]:
            lines += ["", *to_lines([Text(", ").join(key)], color)]
    if folded:
        lines.append(f"{grid.describe_folded(_ROWS)}.")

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


def _sign(mark: Mark | None, words: bool) -> Text:
    if mark is None:
        return Text()
    return Text.assemble((mark.word if words else "." if mark is PASS else mark.letter, mark.style))


def _rows(grid: Grid, rows: list[Row], heads: list[str], words: bool) -> list[list[Text]]:
    """The table's cells. A stack has one column, in which its worlds stand side by side."""
    worlds = [grid.world_name(world) for world in grid.worlds]
    width = max(len(PASS.word) + 1 if words else 1, *map(len, worlds))

    def side_by_side(texts: list[Text]) -> Text:
        for text in texts:
            text.align("left", width)
        return Text(" " if width > 1 else "").join(texts)

    table = [[Text(), *map(Text, heads)]]
    if corner := grid.world_key().partition(":")[0]:
        table.append([Text(corner), *(side_by_side(list(map(Text, worlds))) for _ in heads)])
    for row in rows:
        groups = ([_sign(cell.mark, words) for cell in group] for group in row.cells)
        table.append([Text(first_line(row.name)), *map(side_by_side, groups)])
    return table
