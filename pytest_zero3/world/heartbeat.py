"""A child's pulse: where its main thread stands, sent often enough to explain any hang."""

from __future__ import annotations

import faulthandler
import os
import re
import sys
import tempfile
import threading
from time import process_time, thread_time
from traceback import FrameSummary
from typing import IO

from pytest_zero3.world.processes import kill_group
from pytest_zero3.world.wire import Channel

INTERVAL = 0.25

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_C10D = "torch/distributed/distributed_c10d.py"
_PROFILING_WRAPPER = "deepspeed/utils/nvtx.py"
# Work.wait() is not Python, so the innermost frame is its caller's.
_WAITING = re.compile(r"\.wait\)?\(\)")


def stack_of(thread: int, scratch: IO[bytes]) -> list[FrameSummary]:
    """Another thread's stack, outermost frame first, as far as its innermost 100 frames.

    Not from ``sys._current_frames``: with frame objects held by a second thread, torch operations
    in the first fail at random on corrupted tensors. faulthandler makes no such objects.
    """
    scratch.seek(0)
    scratch.truncate()
    faulthandler.dump_traceback(scratch, all_threads=True)
    scratch.seek(0)
    dump = scratch.read().decode("unicode_escape", "replace")
    own = next(
        (part for part in dump.split("\n\n") if f"{thread:x} " in part.partition("\n")[0]), ""
    )
    return [FrameSummary(file, int(line), name) for file, line, name in _FRAME.findall(own)][::-1]


def _collective(stack: list[FrameSummary]) -> str | None:
    """The name of the collective that this stack waits in, if it does."""
    innermost = next(f for f in reversed(stack) if not f.filename.endswith(_PROFILING_WRAPPER))
    if innermost.filename.endswith(_C10D):
        name = next(frame.name for frame in stack if frame.filename.endswith(_C10D))
        # This one ends by itself, with an error that the test may be expecting.
        return None if name == "monitored_barrier" else name
    return "an asynchronous collective" if _WAITING.search(innermost.line or "") else None


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has entered in each of its process groups."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        names = dict(c10d._world.pg_names) if c10d else {}
        return {name: group._get_sequence_number_for_group() for group, name in names.items()}
    except (AttributeError, RuntimeError):  # torch is half imported, or the backend has no count
        return {}


class Heartbeat(threading.Thread):
    def __init__(self, host: Channel) -> None:
        super().__init__(name="pytest-zero3 heartbeat", daemon=True)
        self._host = host
        self._subject = threading.get_ident()
        self._ending = threading.Event()
        self._scratch = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by end)

    def run(self) -> None:
        while not self._ending.wait(INTERVAL):
            stack = stack_of(self._subject, self._scratch)
            sent = self._host.send(
                "beat",
                stack=[[frame.filename, frame.lineno, frame.name, frame.line] for frame in stack],
                collective=_collective(stack) if stack else None,
                counts=collective_counts(),
                cpu=process_time() - thread_time(),
            )
            if not sent:
                kill_group(os.getpid())

    def end(self) -> None:
        self._ending.set()
        if self.is_alive():  # it is not, in a process that the test forked
            self.join()
        self._scratch.close()
