"""Finds the functions whose change in a good release removes a fault, and shows that change."""

from __future__ import annotations

import ast
import difflib
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial

from pytest_zero3.script import splice
from pytest_zero3.script.narrowing import search
from pytest_zero3.script.narrowing.search import Answer
from pytest_zero3.script.narrowing.trials import Backport, Trials

#: More functions than this are no cause that a person can read.
_MOST_FUNCTIONS = 4
_MOST_LINES = 30


def _is_in(stack: Sequence[Sequence[object]], name: str) -> int:
    """How far in the function lies in the traceback, from 1, or 0 if it is not there."""
    file, _, function = name.partition(":")
    places = [(str(f[0]).rpartition("-packages/")[2], f[2]) for f in stack]
    wanted = file, function.rpartition(".")[2]
    return max((depth for depth, each in enumerate(places, 1) if each == wanted), default=0)


def mending(trials: Trials, backport: Backport, stack: Sequence[Sequence[object]]) -> list[str]:
    """The functions, as ``file:Class.method``, whose later code is enough to remove the fault."""
    trial = partial(trials.with_backport, backport)
    if trial([]) is not Answer.SAME:
        return []
    ran = sorted(trials.ran[backport], key=lambda name: -_is_in(stack, name))
    traced = [name for name in ran if _is_in(stack, name)]
    for first in filter(None, (traced[:1], traced, ran)):
        names = list[str]()
        # A later function may call a changed one that did not run before.
        while names != (more := [*first, *(n for n in trials.ran[backport] if n not in ran)]):
            if trial(names := more) is Answer.GONE:
                found = search.enough(names, trial, _MOST_FUNCTIONS)
                return found if len(found) <= _MOST_FUNCTIONS else []
    return []


def _change(trials: Trials, backport: Backport, name: str) -> Iterator[str]:
    file, _, function = name.partition(":")
    texts = [(each.site / file).read_text("utf-8") for each in trials.sides(backport)]
    nodes = splice.changed(*map(ast.parse, texts))[function]
    old, new = (
        textwrap.dedent("\n".join(text.split("\n")[node.lineno - 1 : node.end_lineno])).split("\n")
        for text, node in zip(texts, nodes, strict=True)
    )
    lines = list(difflib.unified_diff(old, new, lineterm="", n=1))[3:]
    yield f"{file}:{nodes[0].lineno}, {function}:"
    yield from (f"  {'...' if each[:2] == '@@' else each}".rstrip() for each in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"  and {len(lines) - _MOST_LINES} more lines"


def changes(trials: Trials, backport: Backport, names: Sequence[str]) -> list[str]:
    return [line for name in names for line in _change(trials, backport, name)]
