"""Reading from a memory-mapped file without ending up with all of it in memory."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

_MAPPED_AROUND = 1 << 21


@cache
def _libc() -> Any:
    libc: Any = ctypes.CDLL(None, use_errno=True)
    region, number = [ctypes.c_void_p, ctypes.c_size_t], ctypes.c_int
    libc.mmap.argtypes = [*region, number, number, number, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = region
    libc.madvise.argtypes = [*region, number]
    return libc


def map_file(path: Path) -> NDArray[Any]:
    """A file's bytes, which must not be written to.

    torch's mapping is writable, and so must fit in memory. Python's keeps a descriptor open, and a
    tag may have more files than a process may have descriptors.
    """
    import numpy

    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
    memory = memory_at(address, size)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return numpy.frombuffer(memory, numpy.uint8)


def memory_at(address: int, size: int, owner: object = None) -> Any:
    """A buffer for numpy or torch to view, which keeps the memory's owner alive."""
    memory: Any = (ctypes.c_char * size).from_address(address)
    memory.owner = owner
    return memory


def release(address: int, size: int, floor: int) -> None:
    """Give back these pages of an unmodified file mapping. They can be read again.

    Reading a page also maps its neighbours, so those before it go too, down to ``floor``.
    """
    start = -(-max(address - _MAPPED_AROUND, floor) // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        _libc().madvise(start, end - start, mmap.MADV_DONTNEED)


def is_in_file(view: Tensor) -> bool:
    """Whether a tensor of a file that torch mapped is one run of that file's pages."""
    # A storage that can be resized is on the heap, where dropping pages would erase it.
    return view.is_contiguous() and not view.untyped_storage().resizable()


def copy_out(view: Tensor) -> Tensor:
    """Copy a tensor out of an unmodified file mapping, and give back the pages that it touched."""
    copy = view.clone()
    if is_in_file(view):
        release(view.data_ptr(), view.nbytes, view.untyped_storage().data_ptr())
    return copy
