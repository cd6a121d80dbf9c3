"""What a posted command starts on each rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

#: The most ranks taken from a config or a command line, which were meant for a cluster.
MOST_RANKS = 4
USUAL_RANKS = 2


@dataclass(frozen=True)
class Launch:
    #: The script's path or its module's name, and its arguments.
    argv: list[str]
    is_module: bool = False
    env: dict[str, str] = field(default_factory=dict)
    #: How many ranks the reporter had, where the command or the config says.
    processes: int | None = None
    passes_rank: bool = False
    #: A sentence for each thing that was changed.
    notes: list[str] = field(default_factory=list)
    program: str | None = None
    #: See `Command.folder`.
    folder: Path = Path()
    #: The other commands of its shell script. Of those, one that starts no ranks is a `helper`.
    before: Sequence[Launch] = ()
    after: Sequence[Launch] = ()
    is_helper: bool = False

    @property
    def size(self) -> int:
        return min(self.processes or USUAL_RANKS, MOST_RANKS)

    @property
    def has_deepspeed(self) -> bool:
        """Whether accelerate has been told to use it."""
        return self.env.get("ACCELERATE_USE_DEEPSPEED") == "true"
