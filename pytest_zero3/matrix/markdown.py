"""The grid as GitHub's Markdown, small enough for a step summary."""

from __future__ import annotations

import html
from collections.abc import Sequence

from pytest_zero3.matrix.grid import FAIL, Grid, Row
from pytest_zero3.matrix.results import StackResult
from pytest_zero3.output.text import (
    first_line,
    markdown_block,
    markdown_table,
    markdown_text,
    web_link,
)

_ROWS = 25
#: GitHub drops a step summary of more than 1 MiB.
_FAILURES, _FAILURE_LENGTH = 40, 4000
#: Stands where a stack ran a scenario at one stage and not at another.
_GAP = "\u25ab\ufe0f"


def render(results: Sequence[StackResult]) -> str:
    grid = Grid(results)
    shown, folded = grid.split(_ROWS)
    key = ", ".join(f"{mark.emoji} {mark.meaning}" for mark in grid.marks()) + "."
    if grid.world_key():
        key += f" A cell has a mark for each {grid.world_key()}."
    if grid.setting():
        key += f" Measured with {markdown_text(grid.setting())}."
    parts = [key]
    if shown:
        parts.append(_table(grid, shown))
    if folded:
        title = grid.describe_folded(_ROWS)
        parts.append(_details(title, _table(grid, folded)))

    libraries = grid.libraries()
    stacks = [
        [r.label, r.summary(), *(r.installed.get(name, "") for name in libraries)] for r in results
    ]
    header = map(markdown_text, ["Stack", "Result", *libraries])
    parts.append(markdown_table(header, [map(markdown_text, row) for row in stacks]))
    remarks = [
        f"- **{markdown_text(result.label)}**: {markdown_text(remark)}"
        for result in results
        for remark in filter(None, [result.problem, *result.notes])
    ]
    if remarks:
        parts.append("\n".join(remarks))

    if bugs := grid.known_bugs():
        rows = []
        for bug, labels in bugs:
            title, link = markdown_text(bug["title"]), web_link(bug.get("link"))
            rest = map(markdown_text, [", ".join(labels), bug.get("advice") or ""])
            rows.append([f"[{title}]({link})" if link else title, *rest])
        parts.append(markdown_table(["Known bug", "Stacks", "What to do"], rows))

    failures = grid.cells(FAIL)
    for cell in failures[:_FAILURES]:
        assert cell.test
        text = (cell.test.get("failure") or {}).get("text") or ""
        blocks = [
            markdown_text(cell.headline()),
            markdown_block(cell.test["command"], "sh"),
            markdown_block(text[-_FAILURE_LENGTH:], "text"),
        ]
        name = cell.test["nodeid"].rpartition("/")[2]
        parts.append(_details(f"{FAIL.emoji} {name} on {cell.result.label}", "\n\n".join(blocks)))
    if len(failures) > _FAILURES:
        parts.append(f"The HTML page has {len(failures) - _FAILURES} more failures.")
    return "\n\n".join(parts) + "\n"


def _table(grid: Grid, rows: list[Row]) -> str:
    return markdown_table(
        ["Scenario", *(markdown_text(result.label) for result in grid.results)],
        [
            [
                markdown_text(row.name),
                *(
                    "".join(cell.mark.emoji if cell.mark else _GAP for cell in group)
                    if any(cell.mark for cell in group)
                    else ""
                    for group in row.cells
                ),
            ]
            for row in rows
        ],
        align=":-:",
    )


def _details(title: str, body: str) -> str:
    return f"<details><summary>{html.escape(first_line(title))}</summary>\n\n{body}\n\n</details>"
