"""The Python that a stack runs on: this one, or the one that its matrix file names."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version

from pytest_zero3.stacks import distributions, uv
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.distributions import Distribution
from pytest_zero3.stacks.spec import BuildError, Stack

_OLDEST = Version("3.10")
_DESCRIBE = "import json, platform, sys; print(json.dumps([platform.python_version(), sys.path]))"


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    #: What is installed for it, of which a stack shares torch.
    installed: dict[str, Distribution]

    @property
    def is_ours(self) -> bool:
        return self.executable == sys.executable

    @property
    def markers(self) -> dict[str, str]:
        return {
            "python_version": self.version.rpartition(".")[0],
            "python_full_version": self.version,
        }

    @property
    def identity(self) -> tuple[str, str]:
        return os.path.realpath(self.executable), sys.version if self.is_ours else self.version


def interpreter_of(stack: Stack, here: dict[str, Distribution], store: Cache) -> Interpreter:
    ours = Interpreter(sys.executable, platform.python_version(), here)
    if stack.python is None or f"{ours.version}.".startswith(f"{stack.python}."):
        return ours
    try:
        with store.scratch() as folder:
            said = uv.run("python", "find", "--no-project", stack.python, cwd=folder)
        found = _describe(said.splitlines()[-1])
    except (BuildError, OSError, subprocess.CalledProcessError):
        raise BuildError(
            f"{stack.source}: python: there is no Python {stack.python} here; put one on PATH, "
            "as `uv python install` does, or give the path of its executable"
        ) from None
    if Version(found.version) < _OLDEST:
        raise BuildError(
            f"{stack.source}: python: {found.version} is too old; use {_OLDEST} or later"
        )
    return found


@cache
def _describe(executable: str) -> Interpreter:
    said = subprocess.run([executable, "-I", "-c", _DESCRIBE], capture_output=True, check=True)
    version, path = json.loads(said.stdout.splitlines()[-1])
    return Interpreter(executable, version, distributions.scan(map(Path, filter(None, path))))
