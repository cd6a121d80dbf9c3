"""Proof that a run imported its libraries from the stack, and not from somewhere else."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_zero3.stacks.environment import Environment


class ImportLog:
    """A file to which each Python process of a stack adds, as it exits, what it had imported.

    Give the run `variables`, and afterwards call `check`. `startup` writes the file.
    """

    def __init__(self, environment: Environment, folder: Path) -> None:
        self._environment = environment
        self._file = folder / "imports"
        self._file.touch()
        self.variables = {"ZERO3_IMPORT_LOG": str(self._file)}

    def check(self, more: Iterable[Mapping[str, Any]]) -> tuple[dict[str, str], list[str]]:
        """The version of each named package that was imported, and a sentence for each stray one.

        ``more`` are the imports of processes that were killed, and so could not write the file.
        """
        lines = self._file.read_text(encoding="utf-8").splitlines()
        sightings = [*map(json.loads, lines), *more]
        imported, strays = {}, set()
        for module, name in self._environment.modules().items():
            expected = self._environment.installed[name]
            for found in (each[module] for each in sightings if each.get(module, {}).get("path")):
                path = Path(found["path"]).resolve()
                homes = [(expected.site / entry).resolve() for entry in expected.top_level()]
                if any(path.is_relative_to(home) for home in homes):
                    imported[name] = expected.version
                else:
                    imported[name] = str(found["version"] or "unknown")
                    strays.add(f"{module} was imported from {path}, not from the stack")
        return imported, sorted(strays)
