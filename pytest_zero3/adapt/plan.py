"""What the controller asks of the ranks that run a script."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any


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
        """Whether the file has changed since the world started. No program can set that time."""
        return os.path.exists(path) and os.stat(path).st_ctime_ns > self.started
