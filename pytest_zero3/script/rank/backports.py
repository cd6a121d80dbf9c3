"""For a trial, gives some of a library's functions the code that they have in a later release."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any, cast

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import tell
from pytest_zero3.script.splice import splice


@cache
def ran(name: str) -> None:
    """Each function that differs in the later release calls this first."""
    tell({"kind": "ran", "name": name})


class _NewModules:
    """The last finder to be asked. It has the modules that only the later release has."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        files = (name.replace(".", "/") + end for end in (".py", "/__init__.py"))
        found = next(filter(None, map(self._sources.get, files)), None)
        return spec_from_file_location(name, found) if found else None


def install(plan: Plan) -> None:
    sys.meta_path.append(cast("Any", _NewModules(plan.later_sources)))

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
