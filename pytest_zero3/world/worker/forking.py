"""Whether a host that has imported the tests can still fork working children."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from pathlib import Path

#: Threads that a child does not miss: tqdm's redraws bars, and jemalloc's is started again.
_DISPENSABLE = ("tqdm_monitor", "TMonitor", "jemalloc_bg_thd")


def fork() -> int:
    """``os.fork``, without Python's warning about threads. `threads` is our own check of that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _threads() -> dict[int, str]:
    known = {thread.native_id: thread for thread in threading.enumerate()}
    found = {}
    for number in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        if thread := known.get(number):
            if not {thread.name, type(thread).__name__}.intersection(_DISPENSABLE):
                found[number] = f"the thread {thread.name}"
            continue
        with contextlib.suppress(OSError):  # It has just ended.
            if Path(f"/proc/self/task/{number}/comm").read_text().strip() not in _DISPENSABLE:
                found[number] = "native threads, as OpenMP does"
    return found


def threads() -> dict[int, str]:
    """Describe each thread that a forked child would lack and might wait for, by its id."""
    if sys.platform != "linux" or not _threads():
        return {}
    # Libraries that are made for forking, such as OpenBLAS, stop their threads at a fork.
    if not (pid := fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return _threads()


def cuda_problem(device: str) -> str | None:
    """The reason that a child of this host could not use its device, if there is one."""
    torch = sys.modules.get("torch")
    if device != "cuda" or torch is None:
        return None
    if not torch.cuda.is_initialized():
        # A library such as triton can start the driver behind torch's back. Only a child can
        # tell: it then sees no device. Counting them makes no context on any GPU.
        if not (pid := fork()):
            usable = False
            try:
                usable = not torch.cuda._is_in_bad_fork() and torch._C._cuda_getDeviceCount() > 0
            finally:
                os._exit(int(not usable))
        if not os.waitpid(pid, 0)[1]:
            return None
    return "an import started CUDA in the hosts"
