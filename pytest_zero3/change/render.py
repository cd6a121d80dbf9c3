"""The verdict on a change, for a terminal, a step summary and the JSON results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pytest_zero3.change.sorting import ChangeResult, Effect, SortedTest
from pytest_zero3.output.text import first_line, markdown_block, markdown_text, plain

_TITLES = {
    Effect.BROKEN: "Broken by this change",
    Effect.FIXED: "Fixed by this change",
    Effect.FAILING_ALREADY: "Failing already",
    Effect.FLAKY: "Flaky, as a second run differed",
    Effect.NOT_RUN: "No longer run",
}
#: These are shown even when they are empty.
_ALWAYS = (Effect.BROKEN, Effect.FIXED, Effect.FAILING_ALREADY)
#: How many breaks are shown with their commands, and how many tests of each list at all.
_IN_FULL, _LISTED = 10, 50


def _name(each: SortedTest) -> str:
    return first_line(each.nodeid.rpartition("/")[2])


def _why(each: SortedTest) -> str:
    if each.effect is Effect.BROKEN:
        was = f" (before: {each.before})" if each.before.status == "failed" else ""
        return f"{each.after}{was}"
    if each.effect is Effect.FLAKY or not each.known_bug:
        return str(each.after if each.after.status != "passed" else each.before)
    return f"known bug {each.known_bug}"


def _lists(result: ChangeResult) -> list[tuple[str, list[SortedTest], str]]:
    """Each list's title, the entries to show, and words for the rest."""
    if result.problem and not result.differences:
        return []
    lists = [(effect, result.of(effect)) for effect in Effect]
    return [
        (
            f"{_TITLES[effect]}: {len(found) or 'none'}",
            found[:_LISTED],
            f"and {len(found) - _LISTED} more, which --json lists" if found[_LISTED:] else "",
        )
        for effect, found in lists
        if found or effect in _ALWAYS
    ]


def _headline(result: ChangeResult) -> str:
    cached = ", whose results were cached" if result.is_base_cached else ""
    return f"{result.stack}, against {result.base[:9]}{cached}"


def _ending(result: ChangeResult) -> str:
    return f"No verdict: {result.problem}" if result.problem else f"{result.passing} more pass."


def to_text(found: Sequence[ChangeResult]) -> str:
    lines: list[str] = []
    for result in found:
        lines += ["", _headline(result)]
        for title, entries, rest in _lists(result):
            lines += ["", title]
            for place, each in enumerate(entries):
                if each.reproduce and place < _IN_FULL:
                    lines += [f"  {_name(each)}", f"    {_why(each)}", f"    {each.reproduce}"]
                    lines += [f"    {each.bisect}"] if each.bisect else []
                else:
                    lines.append(f"  {_name(each)}: {first_line(_why(each), 100)}")
            lines += [f"  {rest}"] if rest else []
        lines += ["", _ending(result)]
    return plain("\n".join(lines[1:])) + "\n"


def to_markdown(found: Sequence[ChangeResult]) -> str:
    parts: list[str] = []
    for result in found:
        parts.append(f"## {markdown_text(_headline(result))}")
        for title, entries, rest in _lists(result):
            parts.append(f"### {title}")
            for each in entries:
                parts.append(f"- **{markdown_text(_name(each))}**: {markdown_text(_why(each))}")
                if commands := "\n".join(filter(None, [each.reproduce, each.bisect])):
                    parts.append(markdown_block(commands, "sh"))
            parts += [markdown_text(rest)] if rest else []
        parts.append(markdown_text(_ending(result)))
    return "\n\n".join(parts) + "\n"


def to_json(result: ChangeResult) -> dict[str, Any]:
    def entry(each: SortedTest) -> dict[str, Any]:
        return {name: value for name, value in asdict(each).items() if name != "effect"}

    return {
        "stack": result.stack,
        "base": result.base,
        "base_cached": result.is_base_cached,
        "problem": result.problem,
        "passing": result.passing,
        **{effect.value: [entry(each) for each in result.of(effect)] for effect in Effect},
    }
