"""For a trial, gives some of a library's functions the code that they have in a later release."""

from __future__ import annotations

import ast
from functools import cache
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import tell
from pytest_zero3.script.splice import splice


@cache
def ran(name: str) -> None:
    """Each function that differs in the later release calls this first."""
    tell({"kind": "ran", "name": name})


def install(plan: Plan) -> None:
    @patching.wrap("backports")
    def get_code(wrapped: Any, loader: Any, args: Any, kwargs: Any) -> Any:
        file = loader.path.rpartition("-packages/")[2]
        if file not in plan.later_sources:
            return wrapped(*args, **kwargs)
        old, new = (
            ast.parse(Path(p).read_bytes()) for p in (loader.path, plan.later_sources[file])
        )
        splice(
            old,
            new,
            lambda name: f"{file}:{name}" in plan.without,
            lambda name: f"__import__('sys').modules[{__name__!r}].ran({f'{file}:{name}'!r})",
        )
        return compile(old, loader.path, "exec", dont_inherit=True)
