"""Finds the script's own ``if`` that has sent some ranks into a collective without the others."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_zero3.frames import is_users, source_of

Stack = Sequence[Sequence[Any]]

_ASKS_FOR_RANK = re.compile(
    r"(?i)(?<!lora_)(?<![a-z])rank\b(?!\W* (!= -1|> -1|>= 0)\b)|main_process|is_(main|master)"
    r"|(process|global|rank)_zero|process_index|should_save"
)


def _guards(stack: Stack) -> Iterator[tuple[str, int, str]]:
    """Each test of the rank around a line of the script's, as its file, its line and its text."""
    for file, line, *_ in (frame for frame in stack if is_users(frame[0])):
        for node in ast.walk(ast.parse(source_of(file))):
            if not isinstance(node, ast.If):
                continue
            is_inside = node.body[0].lineno <= line <= (node.end_lineno or 0)
            if is_inside and _ASKS_FOR_RANK.search(test := ast.unparse(node.test)):
                yield file, node.lineno, test


def cause_of(waiting: Sequence[Stack], size: int) -> str | None:
    """``waiting`` has the stack of each rank that was left in a collective, of ``size`` in all."""
    found = [dict.fromkeys(_guards(stack)) for stack in waiting]
    for guard in (each for guards in found for each in guards):
        if sum(guard in guards for guards in found) < size:
            file, line, test = guard
            return (
                f"cause: `if {test}:` at {os.path.relpath(file)}:{line} lets only some ranks into "
                "a call that is a collective under ZeRO, so they wait for the others\n"
                "fix:   make that call on every rank, and keep only your own writing and printing "
                "under the `if`"
            )
    return None
