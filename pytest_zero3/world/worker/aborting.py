"""Ends a rank's wait for a peer that has gone. gloo notices that, but a NCCL kernel spins on."""

from __future__ import annotations

import os
import select
import signal

#: A host sends this to its child on a GPU once the child's peers have left the test.
SIGNAL = signal.SIGUSR2


def _raise(*_: object) -> None:
    raise RuntimeError("NCCL communicator was aborted, as the ranks that it waited for have left")


class Aborter:
    """Makes the signal raise in the main thread, and lets another thread `poll` for it.

    A handler runs only once the main thread is back in Python, which takes aborting its groups.
    """

    def __init__(self) -> None:
        self._reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.signal(SIGNAL, _raise)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def poll(self) -> None:
        if select.select([self._reader], [], [], 0)[0] and SIGNAL in os.read(self._reader, 4096):
            from torch.distributed import distributed_c10d

            distributed_c10d._abort_process_group()
