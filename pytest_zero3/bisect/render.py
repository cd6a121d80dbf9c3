"""The result of a search as text, JSON and Markdown."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict

from pytest_zero3 import __version__
from pytest_zero3.bisect.result import Finding, Result, Suspect
from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.stacks.text import markdown_block, markdown_table, markdown_text, plain

FORMAT = "pytest-zero3-bisect"
FORMAT_VERSION = 1
_SUSPECTS = 30


def to_json(result: Result) -> str:
    head = {"format": FORMAT, "version": FORMAT_VERSION, "plugin": __version__}
    return json.dumps({**head, **asdict(result)}, indent=1) + "\n"


def to_text(result: Result) -> str:
    lines = [f"{_count(result)}. To repeat the search:", f"  {result.command}", ""]
    lines += [line for note in result.notes for line in (note, "")]
    for kind, finding in _findings(result):
        if not (found := finding.found):
            lines.append(f"{_range(kind, finding)}:")
            lines += [f"  {line}" for line in _listed(finding)]
            continue
        lines.append(f"first {finding.first} {kind}: {_name(found)}")
        lines += _facts(found)
    if twin := result.same_change:
        lines += [f"same edits on the main line (not probed): {_name(twin)}", *_facts(twin)]
    return "".join(plain(line).rstrip() + "\n" for line in lines)


def to_markdown(result: Result, scrub: Callable[[str], str]) -> str:
    """``scrub`` takes secrets out of the command and of what the tests said."""
    parts = [f"### Bisect of {markdown_text(result.package)}"]
    for kind, finding in _findings(result):
        if not (found := finding.found):
            listed = "\n".join(f"- {markdown_text(line)}" for line in _listed(finding))
            parts += [f"**{_range(kind, finding).capitalize()}:**", listed]
            continue
        parts.append(_paragraph(f"First {finding.first} {kind}", found))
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
    table = markdown_table(["Probe", "Verdict", "Why", "Other packages that it forced"], rows)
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


def _findings(result: Result) -> list[tuple[str, Finding]]:
    both = [("release", result.release), ("commit", result.commit)]
    return [(kind, finding) for kind, finding in both if finding]


def _count(result: Result) -> str:
    counts = {k: sum(probe.kind == k for probe in result.probes) for k in ("release", "commit")}
    return "Probed " + " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)


def _name(suspect: Suspect) -> str:
    return suspect.id if suspect.subject is None else suspect.id[:9]


def _range(kind: str, finding: Finding) -> str:
    return (
        f"unknown probes leave {len(finding.suspects)} that may be the first {finding.first} {kind}"
    )


def _listed(finding: Finding) -> list[str]:
    lines = [f"{_name(suspect)} {suspect.subject or ''}".strip() for suspect in finding.suspects]
    if len(lines) > _SUSPECTS:
        half = _SUSPECTS // 2
        lines[half:-half] = [f"... {len(lines) - _SUSPECTS} more, which --json lists ..."]
    return lines


def _link(text: str, url: str | None) -> str:
    return f"[{text}]({url})" if url else text
