"""Every thread's stack from faulthandler, without its crash on Python 3.11.

faulthandler walks the interpreter's list of threads without that list's lock. Python 3.11 links a
thread in before it has filled it in, and gloo's threads join the list, without the GIL, whenever
they free a tensor. A dump at that moment is a segfault.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import operator
import sys
from collections.abc import Callable
from functools import partial


class _Runtime(ctypes.Structure):
    """How ``_PyRuntimeState`` begins in every release of 3.11."""

    _fields_ = (("flags", ctypes.c_int * 5), ("ending", ctypes.c_void_p), ("lock", ctypes.c_void_p))


def dump_stacks(descriptor: int) -> None:
    dump = partial(faulthandler.dump_traceback, descriptor, all_threads=True)
    if sys.version_info[:2] != (3, 11):
        dump()
        return
    api = ctypes.pythonapi
    lock = ctypes.c_void_p(_Runtime.in_dll(api, "_PyRuntime").lock)
    steps: list[Callable[[], object]] = [
        partial(api.PyThread_acquire_lock, lock, True),
        dump,
        partial(api.PyThread_release_lock, lock),
    ]
    # Whoever took the GIL meanwhile might wait for this lock for ever. So no bytecode may run
    # between the steps: neither a loop of ours, nor a finalizer that the collector calls.
    if gc.isenabled():
        steps = [gc.disable, *steps, gc.enable]
    list(map(operator.methodcaller("__call__"), steps))
