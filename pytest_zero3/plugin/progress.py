"""A pytest plugin that tells `stacks.runner` how far a run has come, by rewriting a small file."""

from __future__ import annotations

import os
from pathlib import Path

import pytest


class _Counter:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._done = self._total = 0

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._total = len(session.items)
        self._write()

    def pytest_runtest_logfinish(self) -> None:
        self._done += 1
        self._write()

    def _write(self) -> None:
        self._file.write_text(f"{self._done}/{self._total}" if self._total else str(self._done))


def pytest_configure(config: pytest.Config) -> None:
    # Taken out of the environment, so that hosts and workers do not count as well.
    if file := os.environ.pop("ZERO3_PROGRESS_FILE", None):
        config.pluginmanager.register(_Counter(Path(file)))
