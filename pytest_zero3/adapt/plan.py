"""What the controller asks of the ranks that run a script."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

#: The nanoseconds in the time of a file that a tiny run wrote, by which later runs know it.
#: A mark beside the file would be one more thing in the user's checkpoint.
STAMP = 333_000_333


@dataclass(frozen=True)
class Plan:
    #: For twins and configs. Nothing in it counts as saved by the script.
    scratch: str
    #: A file's time from just before the world started, in nanoseconds.
    started: int
    stage: int | None = None
    #: The DeepSpeed config for a script that has none, and the file that it came from.
    config: dict[str, Any] | None = None
    config_name: str | None = None
    tiny: bool = False
    steps: int = 0
    #: A model type for each name that is not to be fetched.
    models: dict[str, str] = field(default_factory=dict)

    def is_fresh(self, path: str | os.PathLike[str]) -> bool:
        return os.path.exists(path) and os.stat(path).st_mtime_ns > self.started

    def is_own(self, path: str | os.PathLike[str]) -> bool:
        """Whether this run wrote the file, or an earlier tiny one did."""
        stamped = os.path.exists(path) and os.stat(path).st_mtime_ns % 10**9 == STAMP
        return stamped or self.is_fresh(path)
