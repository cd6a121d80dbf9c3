"""NVMe offload on a CPU. DeepSpeed's swappers run as they are, over plain file reads and writes.

The real op needs a compiler and libaio. Each transfer here is done by the time that it is
submitted, which is one of the orders that the real one allows.
"""

from __future__ import annotations

import ctypes
import os
import sys
from types import SimpleNamespace
from typing import Any

_PINNED = "_zero3_is_pinned"


def _pin(tensor: Any, *args: object, **kwargs: object) -> Any:
    """The swappers take another path for pinned memory, so it is told apart as on a GPU."""
    setattr(tensor.untyped_storage(), _PINNED, True)
    return tensor


def _is_pinned(tensor: Any) -> bool:
    return hasattr(tensor.untyped_storage(), _PINNED)


def _bytes_of(tensor: Any) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


class _FileHandle:
    """As the real one, it counts transfers, and refuses to read past a file's end."""

    is_pinned = staticmethod(_is_pinned)

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._pending = 0

    def async_pwrite(self, tensor: Any, path: str, offset: int = 0) -> int:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(_bytes_of(tensor))
        self._pending += 1
        return 0

    def async_pread(self, tensor: Any, path: str, offset: int = 0) -> int:
        if not os.path.isfile(path) or os.path.getsize(path) < offset + tensor.nbytes:
            return -1
        with open(path, "rb") as file:
            file.seek(offset)
            file.readinto(_bytes_of(tensor))
        self._pending += 1
        return 0

    def wait(self) -> int:
        count, self._pending = self._pending, 0
        return count

    def new_cpu_locked_tensor(self, length: int, like: Any) -> Any:
        return _pin(like.new_empty(length))

    def free_cpu_locked_tensor(self, tensor: Any) -> bool:
        return True


def start_swapper(wrapped: Any, swapper: Any, args: Any, kwargs: Any) -> None:
    op = SimpleNamespace(aio_handle=_FileHandle)
    builder = SimpleNamespace(load=lambda verbose=True: op)
    vars(sys.modules[type(swapper).__module__])["AsyncIOBuilder"] = lambda: builder
    accelerator = sys.modules["deepspeed.accelerator"].get_accelerator()
    vars(accelerator).update(pin_memory=_pin, is_pinned=_is_pinned)
    sys.modules["torch"].Tensor.is_pinned = _is_pinned
    wrapped(*args, **kwargs)
