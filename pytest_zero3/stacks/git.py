"""Run git."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from pytest_zero3.stacks.spec import BuildError

#: Set inside hooks and aliases, where they would aim every command at the user's repository.
_DROPPED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class GitError(BuildError):
    """git failed, or is not installed."""


def git(folder: Path, *args: str | Path) -> str:
    environ = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *map(str, args)],
            env={**environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise GitError("git is not installed; install it") from None
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        causes = [line for line in log.splitlines() if line.startswith(("fatal:", "error:"))]
        raise GitError(causes[0].partition(": ")[2] if causes else f"git {args[0]} failed", log)
    return os.fsdecode(done.stdout).rstrip("\n")
