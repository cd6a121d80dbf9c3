"""The grid as an SVG picture for a README: only the rows where something happened."""

from __future__ import annotations

import html
from collections.abc import Sequence

from pytest_zero3.matrix.grid import Grid, Mark
from pytest_zero3.matrix.results import StackResult
from pytest_zero3.output.text import first_line

_ROWS = 15
_MARGIN, _ROW, _CELL, _GAP = 16, 22, 24, 12
#: The width of a character of the 12-pixel monospace font.
_CHARACTER = 7.3
_SOFT = 'fill="#59636e"'


def render(results: Sequence[StackResult]) -> str:
    grid = Grid(results)
    rows, _ = grid.split(_ROWS)
    corner = grid.world_key().partition(":")[0]
    names = [first_line(row.name, 80) for row in rows]
    labels = [first_line(result.label, 40) for result in results]
    left = _MARGIN + _width(corner, *names) + _GAP
    inner = _CELL * len(grid.worlds)
    turned = _width(*labels) > inner + _CELL
    step = _GAP + (inner if turned else max(inner, _width(*labels)))
    y = _MARGIN + (_width(*labels) if turned else 12)

    shapes = []
    for column, label in enumerate(labels):
        x = left + column * step + inner // 2
        place = f'transform="rotate(-90 {x} {y})" dy="4"' if turned else 'text-anchor="middle"'
        shapes.append(_label(x, y, label, f'font-weight="bold" {place}'))
    if corner:
        y += 18
        shapes.append(_label(_MARGIN, y, corner, _SOFT))
        for column in range(len(labels)):
            for index, world in enumerate(grid.worlds):
                x = left + column * step + index * _CELL + _CELL // 2 - 1
                shapes.append(_label(x, y, grid.world_name(world), f'{_SOFT} text-anchor="middle"'))
    y += 8
    for name, row in zip(names, rows, strict=True):
        shapes.append(_label(_MARGIN, y + 14, name))
        shapes += [
            _mark(left + column * step + index * _CELL, y, cell.mark)
            for column, group in enumerate(row.cells)
            for index, cell in enumerate(group)
            if cell.mark
        ]
        y += _ROW

    note = ". ".join(filter(None, [grid.describe_folded(_ROWS), grid.setting()]))
    shapes.append(_label(_MARGIN, y + 18, note, _SOFT))
    x, y = _MARGIN, y + 30
    for mark in grid.marks():
        shapes += [_mark(x, y, mark), _label(x + _CELL + 4, y + 14, mark.meaning)]
        x += _CELL + _width(mark.meaning) + 20
    width = max(left + step * len(labels), x, _MARGIN + _width(note)) + _MARGIN
    height = y + _ROW + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-size="12" fill="#1f2328" '
        'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace">\n'
        "<title>ZeRO scenarios by stack of library versions</title>\n"
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _width(*texts: str) -> int:
    return round(max(map(len, texts)) * _CHARACTER)


def _label(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{html.escape(first_line(text))}</text>'


def _mark(x: int, y: int, mark: Mark) -> str:
    box = (
        f'<rect x="{x}" y="{y}" width="{_CELL - 2}" height="{_ROW - 2}" rx="4" fill="{mark.fill}"/>'
    )
    look = f'fill="{mark.ink}" font-weight="bold" text-anchor="middle"'
    return box + _label(x + _CELL // 2 - 1, y + 14, mark.letter, look)
