"""Starting and stopping the torchrun process of one node."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_zero3.world.processes import kill_descendants, kill_group
from pytest_zero3.world.wire import SOCKETS_VARIABLE


class Agent:
    """Runs `worker.agent` with these arguments, and keeps its output in a file below ``folder``."""

    def __init__(self, arguments: Sequence[str], env: Mapping[str, str], folder: Path) -> None:
        folder = Path(tempfile.mkdtemp(prefix="torchrun-", dir=folder))
        self.log = folder / "output.log"
        self._sockets = tempfile.mkdtemp(prefix="zero3-mp-")
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest_zero3.world.worker.agent", *arguments, folder],
                env={**os.environ, **env, SOCKETS_VARIABLE: self._sockets},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self) -> None:
        if self.process.poll() is None:
            kill_descendants(self.process.pid)
            kill_group(self.process.pid)
        self.process.communicate()
        shutil.rmtree(self._sockets, ignore_errors=True)
