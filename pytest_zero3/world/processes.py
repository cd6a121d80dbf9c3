"""Ending processes so that none outlives its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
#: In the command lines of the helpers that remove semaphores and shared memory. Each does that,
#: and exits, once the processes that it serves have gone.
_CLEANERS = (".resource_tracker import main", "torch_shm_manager")


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even if it is stopped or stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _kill(pid: int) -> None:
    """Kill a process, unless it is one that cleans up after the others."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        with contextlib.suppress(psutil.Error):
            if any(part in word for word in process.cmdline() for part in _CLEANERS):
                return
        process.kill()


def _members(leader: int) -> set[int]:
    import psutil

    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == leader:
                members.add(pid)
    return members


def kill_group(leader: int) -> None:
    """Kill the members of a process group, with any that they start meanwhile. Ourselves last."""
    try:
        os.killpg(leader, 0)
    except OSError:
        return
    seen = {os.getpid()}
    while members := _members(leader) - seen:
        # Should we be killed midway, others can still find the group through its leader.
        for pid in sorted(members, key=lambda each: each == leader):
            _kill(pid)
        seen |= members
    if os.getpgrp() == leader:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_descendants(pid: int) -> None:
    """Kill all that ``pid`` started, with what they left in their process groups."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in reversed(psutil.Process(pid).children(recursive=True)):
            kill_group(process.pid)
            _kill(process.pid)


def describe_exit(status: int) -> str:
    """Words for a status in ``subprocess``'s convention, where -N means signal N."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}"
