"""The controller's terminal, as ranks use it: streamed output under ``-s``, and pdb."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Container
from typing import Any

import pytest

_LONGEST_LINE = 1 << 16


class Console:
    """Lives for one job."""

    def __init__(self, streamed: Container[int]) -> None:
        self._streamed = streamed
        self._keeps = True
        self._capture: Any = None
        self._partial: dict[int, str] = defaultdict(str)
        self._debugged: int | None = None
        #: Under ``--pdb`` or ``--trace`` there are no deadlines.
        self.debugs_failures = False

    @classmethod
    def of(cls, config: pytest.Config, size: int, always_keep: bool) -> Console:
        capture = config.getoption("capture")
        console = cls(range(size) if capture in ("no", "tee-sys") else ())
        console._keeps = always_keep or capture != "no"
        console._capture = config.pluginmanager.getplugin("capturemanager")
        console.debugs_failures = any(config.getoption(name, False) for name in ("usepdb", "trace"))
        return console

    @property
    def attached(self) -> bool:
        return self._debugged is not None

    def attach(self, rank: int) -> None:
        if self._debugged is None:
            self._debugged = rank
            self._write(f"\n[rank {rank}] is in the debugger; deadlines are off\n")

    def show(self, rank: int, text: str) -> bool:
        """Print a rank's output if it is to be seen now. True where it need not be kept."""
        if rank == self._debugged:
            self._write(text)
            return True
        if streams := rank in self._streamed:
            *lines, self._partial[rank] = (self._partial[rank] + text).split("\n")
            if len(self._partial[rank]) > _LONGEST_LINE:
                lines.append(self._partial.pop(rank))
            self._write("".join(f"[rank {rank}] {line}\n" for line in lines))
        return streams and not self._keeps

    def read_line(self) -> str:
        if self._capture:
            self._capture.suspend_global_capture(in_=True)
        try:
            return sys.stdin.readline()
        except OSError:
            return ""

    def finish(self) -> None:
        for rank, text in self._partial.items():
            if text:
                self._write(f"[rank {rank}] {text}\n")

    @staticmethod
    def _write(text: str) -> None:
        sys.stdout.write(text)
        sys.stdout.flush()
