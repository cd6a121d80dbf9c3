"""Ending processes so that none outlives its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even if it is stopped or stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_descendants(pid: int) -> None:
    """Kill all that ``pid`` started, with what they left in their process groups."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in reversed(psutil.Process(pid).children(recursive=True)):
            kill_group(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()


def describe_exit(status: int) -> str:
    """Words for a status in ``subprocess``'s convention, where -N means signal N."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}"
