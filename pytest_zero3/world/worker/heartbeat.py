"""A child's heartbeat: where its threads stand, sent often enough to explain any hang."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.world.messages import INTERVAL
from pytest_zero3.world.processes import kill_group
from pytest_zero3.world.wire import Channel, clock
from pytest_zero3.world.worker import waits


def _groups() -> dict[Any, str]:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return dict(c10d._world.pg_names) if c10d else {}


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has entered in each of its process groups."""
    try:
        return {name: group._get_sequence_number_for_group() for group, name in _groups().items()}
    except (AttributeError, RuntimeError):  # torch is half imported, or the backend has no count
        return {}


def _shortest_timeout() -> float | None:
    """The shortest timeout of this rank's process groups, in seconds."""
    try:
        backends = [group._get_backend(kind) for group in _groups() for kind in group._device_types]
        return min((each.options._timeout.total_seconds() for each in backends), default=None)
    except (AttributeError, RuntimeError):  # as above
        return None


class Heartbeat(threading.Thread):
    """Watches the thread that made it, from `start` until `end` or the process's death."""

    def __init__(self, host: Channel, also: Callable[[], None] = lambda: None) -> None:
        """``also`` is called after each beat."""
        super().__init__(name="pytest-zero3 heartbeat", daemon=True)
        self._host = host
        self._also = also
        self._subject = threading.get_ident()
        self._ending = threading.Event()
        self._scratch = waits.scratch_file()
        patching.edit("show-work-waits")(waits.show_work_waits)

    def run(self) -> None:
        while not self._ending.wait(INTERVAL):
            if not self._beat():
                kill_group(os.getpid())
            self._also()

    def _beat(self) -> bool:
        now, stacks = clock(), waits.read_stacks(self._scratch)
        stacks.pop(threading.get_ident(), None)
        main = stacks.pop(self._subject, [])
        collective = waits.collective(main)
        threads = {thread.ident: thread for thread in threading.enumerate()}
        waiting = {
            ident: name for ident, each in stacks.items() if (name := waits.collective(each))
        }
        return self._host.send(
            {
                "kind": "beat",
                "time": now,
                "stack": [[frame.filename, frame.lineno, frame.name, frame.line] for frame in main],
                "collective": collective,
                "threads": [
                    getattr(threads.get(ident), "name", "unnamed")
                    for ident, stack in stacks.items()
                    if ident not in waiting and waits.may_communicate(stack, threads.get(ident))
                ],
                "waiting_threads": list(waiting.values()),
                "counts": collective_counts(),
                "timeout": _shortest_timeout() if collective else None,
                "cpu": time.process_time() - time.thread_time(),
            }
        )

    def end(self) -> None:
        self._ending.set()
        self.join()
        self._scratch.close()
