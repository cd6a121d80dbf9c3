"""Reading from a memory-mapped file without ending up with all of it in memory."""

from __future__ import annotations

import ctypes
import mmap
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_MAPPED_AROUND = 1 << 21


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def map_file(path: Path) -> Tensor:
    """A file's bytes, read-only. torch's own mapping is writable, and so must fit in memory."""
    import torch

    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the buffer is read-only
        return torch.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8
        )


def release(view: Tensor) -> None:
    """Give back the pages of a view into an unmodified file mapping. They can be read again.

    Reading a page also maps its neighbours, so those before it in its storage go too.
    """
    storage = view.untyped_storage()
    # A storage that can be resized is on the heap, where dropping pages would erase it.
    if view.is_contiguous() and not storage.resizable():
        start = max(view.data_ptr() - _MAPPED_AROUND, storage.data_ptr())
        start = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (view.data_ptr() + view.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            _madvise()(start, end - start, mmap.MADV_DONTNEED)


def copy_out(view: Tensor) -> Tensor:
    """Copy a tensor out of an unmodified file mapping, and give back the pages that it touched."""
    copy = view.clone()
    release(view)
    return copy
