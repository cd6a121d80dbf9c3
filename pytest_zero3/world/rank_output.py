"""The controller's terminal, as ranks use it: streamed output under ``-s``, and pdb."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Container

_LONGEST_LINE = 1 << 16


class RankOutput:
    """Shows the output of one job's ranks as it comes, and reads input for a rank's debugger.

    ``streamed`` are the ranks to show, and ``keeps_streamed`` says whether their output is also
    recorded. ``free_input`` is called before a line is read, in case standard input is captured.
    """

    def __init__(
        self,
        streamed: Container[int] = (),
        keeps_streamed: bool = True,
        free_input: Callable[[], None] = lambda: None,
    ) -> None:
        self._streamed = streamed
        self._keeps = keeps_streamed
        self._free_input = free_input
        self._partial: dict[int, str] = defaultdict(str)
        self._debugged: int | None = None

    @property
    def attached(self) -> bool:
        return self._debugged is not None

    def attach(self, rank: int) -> None:
        if self._debugged is None:
            self._debugged = rank
            self._write(f"\n[rank {rank}] is in the debugger; deadlines are off\n")

    def show(self, rank: int, text: str) -> bool:
        """Print a rank's output if it is to be seen now. Returns True if it need not be kept."""
        if rank == self._debugged:
            self._write(text)
            return True
        if streams := rank in self._streamed:
            *lines, self._partial[rank] = (self._partial[rank] + text).split("\n")
            if len(self._partial[rank]) > _LONGEST_LINE:
                lines.append(self._partial.pop(rank))
            self._write("".join(f"[rank {rank}] {line}\n" for line in lines))
        return streams and not self._keeps

    def say(self, text: str) -> None:
        """Print a line of the controller's own."""
        self._write(f"\nzero3: {text}\n")

    def read_line(self) -> str:
        self._free_input()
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
