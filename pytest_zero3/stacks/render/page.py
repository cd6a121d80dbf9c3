"""The grid as one web page with no scripts and nothing to fetch. A cell opens as a popover."""

from __future__ import annotations

import html
from collections.abc import Sequence
from pathlib import Path

from pytest_zero3.stacks.render.grid import KINDS, PASS, Cell, Grid
from pytest_zero3.stacks.results import StackResult, exit_status
from pytest_zero3.stacks.text import plain, web_link

_VERDICTS = ("Everything went as expected", "A test failed", "No verdict")
#: With more stacks than this, their names are turned on end.
_UPRIGHT = 8


def render(results: Sequence[StackResult]) -> str:
    grid = Grid(results)
    panels: dict[str, str] = {}
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    style += "".join(f".{k.name} {{ color: {k.ink}; background: {k.fill} }}\n" for k in KINDS)
    key = "".join(
        f'<li><span class="mark {kind.name}">{kind.letter}</span> {kind.meaning}</li>'
        for kind in grid.kinds()
    )
    quiet = sum(not row.notable for row in grid.rows)
    fold = (
        f'<label><input type="checkbox" id="fold"> Hide the {quiet} that passed or were skipped'
        "</label>"
    )
    sections = [
        f"<h1>{_VERDICTS[exit_status(results)]}</h1>",
        f"<p>ZeRO version matrix. {_text(grid.setting())}</p>",
        "<h2>Scenarios</h2>",
        f'<div class="key"><ul>{key}</ul>{fold if 0 < quiet < len(grid.rows) else ""}</div>',
        "<p>Select any mark but a pass to see why, and the command that reproduces it.</p>",
        _grid(grid, panels),
        "<h2>Stacks</h2>",
        _stacks(grid, panels),
        _bugs(grid),
        *panels.values(),
    ]
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>ZeRO version matrix</title>\n<style>\n{style}</style>\n"
        + "\n".join(sections)
        + "\n</html>\n"
    )


def _text(value: object) -> str:
    return html.escape(plain(str(value)))


def _grid(grid: Grid, panels: dict[str, str]) -> str:
    span = len(grid.worlds)
    heads = "".join(
        f'<th scope="colgroup" colspan="{span}" class="first"><span>{_text(r.label)}</span></th>'
        for r in grid.results
    )
    lines = [f"<thead><tr><td></td>{heads}</tr>"]
    if grid.world_key():
        worlds = "".join(
            f'<th scope="col"{_first(index)}>{_text(grid.world_name(world))}</th>'
            for index, world in enumerate(grid.worlds)
        )
        corner = grid.world_key().partition(":")[0]
        lines.append(f'<tr class="worlds"><td>{corner}</td>{worlds * len(grid.results)}</tr>')
    lines.append("</thead><tbody>")
    for row in grid.rows:
        cells = "".join(
            f"<td{_first(index)}>{_mark(cell, f'stack-{column}', panels)}</td>"
            for column, group in enumerate(row.cells)
            for index, cell in enumerate(group)
        )
        kind = "notable" if row.notable else "quiet"
        lines.append(f'<tr class="{kind}"><th scope="row">{_text(row.name)}</th>{cells}</tr>')
    kind = "grid turned" if len(grid.results) > _UPRIGHT else "grid"
    return f'<div class="scroll"><table class="{kind}">' + "\n".join(lines) + "</table></div>"


def _first(index: int) -> str:
    return "" if index else ' class="first"'


def _mark(cell: Cell, stack_panel: str, panels: dict[str, str]) -> str:
    if not cell.kind:
        return ""
    look = f'class="mark {cell.kind.name}" aria-label="{cell.kind.meaning}"'
    if cell.kind is PASS:
        return f'<span {look} role="img">{PASS.letter}</span>'
    target = stack_panel
    if cell.test:
        target = f"test-{len(panels)}"
        bug = cell.result.bug(cell.test)
        panels[target] = _panel(
            target,
            cell.test["nodeid"].rpartition("/")[2],
            [
                f"<p>{cell.kind.meaning.capitalize()} on <b>{_text(cell.result.label)}</b></p>",
                f"<p>{_bug_title(bug)}. {_text(bug.get('advice') or '')}</p>" if bug else "",
                f"<p>{_text(cell.headline())}</p>",
            ],
            cell.test["command"],
            (cell.test.get("failure") or {}).get("text"),
        )
    hint = _text(cell.headline())
    return f'<button {look} title="{hint}" popovertarget="{target}">{cell.kind.letter}</button>'


def _panel(name: str, title: str, parts: list[str], command: str, text: str | None) -> str:
    return (
        f'<section popover id="{name}">'
        f'<button class="close" popovertarget="{name}" popovertargetaction="hide">Close</button>'
        f"<h3>{_text(title)}</h3>{''.join(parts)}"
        f'<h4>Reproduce</h4><pre class="command">{_text(command)}</pre>'
        + (f"<h4>Output</h4><pre>{_text(text)}</pre>" if text else "")
        + "</section>"
    )


def _stacks(grid: Grid, panels: dict[str, str]) -> str:
    libraries = grid.libraries()
    rows = []
    for column, result in enumerate(grid.results):
        name = f"stack-{column}"
        remarks = [result.description, result.problem, *result.notes]
        for title, versions in (("Imported", result.imported), ("Installed", result.installed)):
            if versions:
                remarks.append(f"{title}: {', '.join(f'{n} {v}' for n, v in versions.items())}")
        parts = [f"<p>{_text(remark)}</p>" for remark in remarks if remark]
        panels[name] = _panel(name, result.label, parts, result.command, result.log)
        rows.append(
            [
                f'<button class="link" popovertarget="{name}">{_text(result.label)}</button>',
                _text(result.summary()),
                *(_text(result.installed.get(library, "")) for library in libraries),
            ]
        )
    return _table(["Stack", "Result", *libraries], rows)


def _bugs(grid: Grid) -> str:
    rows = [
        [_bug_title(bug), _text(", ".join(labels)), _text(bug.get("advice") or "")]
        for bug, labels in grid.known_bugs()
    ]
    return "<h2>Known bugs</h2>" + _table(["Bug", "Stacks", "What to do"], rows) if rows else ""


def _bug_title(bug: dict[str, object]) -> str:
    link = web_link(bug.get("link"))
    return f'<a href="{_text(link)}">{_text(bug["title"])}</a>' if link else _text(bug["title"])


def _table(header: list[str], rows: list[list[str]]) -> str:
    head = "".join(f"<th>{_text(title)}</th>" for title in header)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return (
        f'<div class="scroll"><table class="list"><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )
