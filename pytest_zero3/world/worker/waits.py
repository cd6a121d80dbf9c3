"""What the threads of a rank are waiting for, read from their stacks."""

from __future__ import annotations

import ctypes
import re
import tempfile
import threading
from traceback import FrameSummary
from typing import IO, Any

from pytest_zero3.frames import is_installed, is_users
from pytest_zero3.world.worker.stack_dump import dump_stacks

Frames = list[FrameSummary]

_THREAD = re.compile(r"[Tt]hread 0x([0-9a-f]+)")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_C10D = "torch/distributed/distributed_c10d.py"
#: Libraries whose own threads may enter a collective, or run a callback that does.
_COMMUNICATING = ("/torch/distributed/", "/torch/futures/", "/deepspeed/")
#: The lines on which the standard library waits, with no timeout, for another thread.
_PARKED = re.compile(r"^waiter\.acquire\(\)$|work_queue\.get\(block=True\)")
#: The thread of fsspec's event loop, whose stack shows nothing but asyncio.
_FSSPEC = "fsspecIO"
#: The thread that hands a script's partitions to a rank that saves. It uses files alone.
LENDER = "pytest-zero3 partitions"
_CLOSE_ON_EXEC = 1


def scratch_file() -> IO[bytes]:
    """A file for `read_stacks`. On Linux it is in memory, so it works when the disk is full."""
    # From libc, as conda-forge's Pythons are built without os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := create(b"pytest-zero3 stacks", _CLOSE_ON_EXEC)) >= 0:
        return open(descriptor, "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def read_stacks(scratch: IO[bytes]) -> dict[int, Frames]:
    """Each thread's stack, outermost frame first, as far as its innermost 100 frames.

    Not from ``sys._current_frames``: with frame objects held by a second thread, torch operations
    in the first fail at random on corrupted tensors. faulthandler makes no such objects.
    """
    scratch.seek(0)
    scratch.truncate()
    dump_stacks(scratch.fileno())
    scratch.seek(0)
    return {
        int(thread[1], 16): [
            FrameSummary(file, int(line), name, lookup_line=False)
            for file, line, name in _FRAME.findall(part)[::-1]
        ]
        for part in scratch.read().decode("unicode_escape", "replace").split("\n\n")
        if (thread := _THREAD.search(part))
    }


def show_work_waits(c10d: Any, _: list[str]) -> None:
    """Give ``Work.wait`` a Python frame, which tells it from every other ``wait()`` in a stack."""
    native = c10d.Work.wait

    def until_peers_arrive(work: Any) -> Any:
        __tracebackhide__ = True
        return native(work)

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # Given a timeout, the wait ends by itself.
        return native(work, *args, **kwargs) if args or kwargs else until_peers_arrive(work)

    c10d.Work.wait = wait


def collective(stack: Frames) -> str | None:
    """The name of the collective in which this stack waits for other ranks, if it does."""
    if not stack:
        return None
    on_work = (stack[-1].filename, stack[-1].name) == (__file__, "until_peers_arrive")
    if not (on_work or stack[-1].filename.endswith(_C10D)):
        return None
    calls = (frame.name for frame in stack if frame.filename.endswith(_C10D))
    name = next(calls, "an asynchronous collective")
    # This one ends by itself, with an error that the test may be expecting.
    return None if name == "monitored_barrier" else name


def may_communicate(stack: Frames, thread: threading.Thread | None) -> bool:
    """Whether a thread other than the main one might yet enter a collective on its own.

    Two kinds cannot: one that only another thread can wake, such as a pool's idle worker, and the
    housekeeping of a library that does not communicate, such as tqdm's monitor.
    """
    is_harmless = getattr(thread, "name", "") in (_FSSPEC, LENDER)
    if not stack or _PARKED.search(stack[-1].line or "") or is_harmless:
        return False
    files = [frame.filename for frame in stack]
    # A timer's stack does not show yet what it is going to call.
    if code := getattr(getattr(thread, "function", None), "__code__", None):
        files.append(code.co_filename)
    if any(is_users(file) or any(part in file for part in _COMMUNICATING) for file in files):
        return True
    return not any(map(is_installed, files))
