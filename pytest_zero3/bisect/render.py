"""The result of a search as text, JSON and Markdown."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict

from pytest_zero3 import __version__
from pytest_zero3.bisect.result import BisectResult, Boundary, Suspect
from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.output.text import markdown_block, markdown_table, markdown_text, plain, plural

FORMAT = "pytest-zero3-bisect"
FORMAT_VERSION = 1
_SUSPECTS = 30


def to_json(result: BisectResult) -> str:
    head = {"format": FORMAT, "version": FORMAT_VERSION, "plugin": __version__}
    return json.dumps({**head, **asdict(result)}, indent=1) + "\n"


def to_text(result: BisectResult) -> str:
    lines = [f"{_count(result)}. To repeat the search:", f"  {result.command}", ""]
    lines += [line for note in result.notes for line in (note, "")]
    for kind, boundary in _boundaries(result):
        if not (found := boundary.found):
            lines.append(f"{_range(kind, boundary)}:")
            lines += [f"  {line}" for line in _listed(boundary)]
            continue
        lines.append(f"first {boundary.first} {kind}: {_name(found)}")
        lines += _facts(found)
    if original := result.same_change:
        lines += [f"same edits on the main line (not probed): {_name(original)}", *_facts(original)]
    return "".join(plain(line).rstrip() + "\n" for line in lines)


def to_markdown(result: BisectResult, scrub: Callable[[str], str]) -> str:
    """Render the result for an issue. ``scrub`` takes secrets out of commands and failures."""
    parts = [f"### Bisect of {markdown_text(result.package)}"]
    for kind, boundary in _boundaries(result):
        if not (found := boundary.found):
            listed = "\n".join(f"- {markdown_text(line)}" for line in _listed(boundary))
            parts += [f"**{_range(kind, boundary).capitalize()}:**", listed]
            continue
        parts.append(_paragraph(f"First {boundary.first} {kind}", found))
    if result.same_change:
        parts.append(_paragraph("Same edits on the main line (not probed)", result.same_change))
    parts += map(markdown_text, result.notes)
    parts.append(markdown_text(f"These pass at {result.good}, and fail like this at {result.bad}:"))
    failures = [f"{name}\n  {failure}" for name, failure in result.fault.items()]
    parts.append(markdown_block(scrub("\n".join(failures)), "text"))
    others = [
        f"{name} {result.installed[name]}"
        for name in LIBRARIES
        if name in result.installed and name != result.package
    ]
    beside = f" with {', '.join(others)}" if others else ""
    parts.append(markdown_text(f"Run by pytest-zero3 {__version__}{beside}. To repeat the search:"))
    parts.append(markdown_block(scrub(result.command), "sh"))
    rows = [
        map(
            markdown_text, [probe.name, probe.verdict, scrub(probe.reason), ", ".join(probe.forced)]
        )
        for probe in result.probes
    ]
    table = markdown_table(["Probe", "Label", "Why", "Other packages that it forced"], rows)
    parts.append(f"<details><summary>{_count(result)}</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(parts) + "\n"


def _facts(found: Suspect) -> list[str]:
    if found.subject is None:
        return []
    lines = [f"  subject:      {found.subject}", f"  author date:  {found.author_date}"]
    if found.pull_request:
        lines.append(f"  pull request: #{found.pull_request} {found.pull_request_url or ''}")
    return lines


def _paragraph(title: str, found: Suspect) -> str:
    line = f"**{title}: {_link(_name(found), found.url)}**"
    if found.subject is not None:
        line += f" {markdown_text(found.subject)}, written {str(found.author_date)[:10]}"
    if found.pull_request:
        line += f", pull request {_link(f'#{found.pull_request}', found.pull_request_url)}"
    return line


def _boundaries(result: BisectResult) -> list[tuple[str, Boundary]]:
    both = [("release", result.release), ("commit", result.commit)]
    return [(kind, boundary) for kind, boundary in both if boundary]


def _count(result: BisectResult) -> str:
    counts = {k: sum(probe.kind == k for probe in result.probes) for k in ("release", "commit")}
    return "Probed " + " and ".join(plural(n, kind) for kind, n in counts.items() if n)


def _name(suspect: Suspect) -> str:
    return suspect.id if suspect.subject is None else suspect.id[:9]


def _range(kind: str, boundary: Boundary) -> str:
    count = len(boundary.suspects)
    return f"unknown probes leave {count} that may be the first {boundary.first} {kind}"


def _listed(boundary: Boundary) -> list[str]:
    lines = [f"{_name(suspect)} {suspect.subject or ''}".strip() for suspect in boundary.suspects]
    if len(lines) > _SUSPECTS:
        half = _SUSPECTS // 2
        lines[half:-half] = [f"... {len(lines) - _SUSPECTS} more, which --json lists ..."]
    return lines


def _link(text: str, url: str | None) -> str:
    return f"[{text}]({url})" if url else text
