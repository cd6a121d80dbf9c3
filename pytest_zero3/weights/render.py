"""Findings as text that fits on one screen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_zero3.output.text import plural, printable
from pytest_zero3.weights.findings import Finding, in_order
from pytest_zero3.weights.names import grouped

_LINES = 30
_KEY_LINES = 8
_WIDTH = 240


def render(findings: Sequence[Finding]) -> str:
    """Render findings, and then the command that rescues the last checkpoint that has one."""
    commands = [each.rescue for each in findings if each.rescue]
    advice = ["to get the weights back:", f"  {commands[-1]}"] if commands else []
    return "\n".join(map(printable, _lines(findings) + advice))


def _lines(findings: Sequence[Finding]) -> list[str]:
    """A finding that recurs is shown once, and many get less detail each."""
    places: dict[Finding, list[str]] = {}
    for each in in_order(findings):
        anywhere = replace(each, path=None, rescue=None)
        places.setdefault(anywhere, []).extend([each.path] if each.path else [])
    for key_lines in (_KEY_LINES, 4, 2):
        blocks = [_in_full(each, paths, key_lines) for each, paths in places.items()]
        if sum(map(len, blocks)) <= _LINES:
            return [line for block in blocks for line in block]

    # Too many: the first few kinds in full, and a line for whatever is left of each kind.
    kinds: dict[str, list[Finding]] = {}
    for each in places:
        kinds.setdefault(each.code, []).append(each)
    lines: list[str] = []
    for done, alike in enumerate(kinds.values()):
        block = _in_full(alike[0], places[alike[0]], 2)
        if len(lines) + len(block) + len(kinds) - done <= _LINES:
            lines += block
            alike = alike[1:]
        if alike:
            keys = grouped(key for each in alike for key in each.keys)
            paths = grouped(path for each in alike for path in places[each])
            where = " in ".join(_first_of(names) for names in (keys, paths) if names)
            lines.append(f"{alike[0].severity} [{alike[0].code}] also {where}")
    return lines


def _in_full(each: Finding, paths: list[str], key_lines: int) -> list[str]:
    count = f" ({plural(len(each.keys), 'key')})" if each.keys else ""
    lines = [f"{each.severity} [{each.code}] {each.message}{count}"]
    if paths:
        lines.append(f"  in:    {_first_of(grouped(paths))}")
    groups = grouped(each.keys)
    shown = groups[:key_lines]
    if len(groups) > key_lines:
        shown[-1] = _first_of(groups[key_lines - 1 :])
    lines += [f"  {'' if row else 'keys:':<6} {_cut(group)}" for row, group in enumerate(shown)]
    sides = [("expected", each.expected), ("found", each.found)]
    if contrast := ", ".join(f"{side} {text}" for side, text in sides if text):
        first = f"{_cut(each.keys[0])}: " if len(each.keys) > 1 else ""
        lines.append(f"  {first}{_cut(contrast)}")
    return [*lines, f"  cause: {each.cause}", f"  fix:   {each.fix}"]


def _first_of(names: list[str]) -> str:
    return _cut(names[0]) + (f" and {len(names) - 1:,} more" if names[1:] else "")


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH // 2]}...{text[3 - _WIDTH // 2 :]}"
