"""The output folder appears whole or not at all, and never takes the place of anything."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.formats.files import refuse

_DRAFT = ".zero3-draft"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def in_bytes(size: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size} bytes"


def require_free(output: Path, *sources: Path) -> None:
    """Refuse an output that holds anything, or that lies in a source."""
    for source in sources:
        if output.resolve().is_relative_to(source.resolve()):
            raise refuse(output, f"it is inside {source}, which is only read; name another folder")
    try:
        is_taken = os.path.lexists(output) and not (
            output.is_dir() and set(os.listdir(output)) <= {_DRAFT}
        )
    except OSError as error:
        raise _cannot_write(output, error, 0) from None
    if is_taken:
        raise refuse(output, "it exists, and nothing is ever overwritten; name a new folder")


@contextmanager
def draft(output: Path, needed: int) -> Iterator[Path]:
    """A hidden folder on the output's disk. If all goes well, its files become the output's."""
    # An empty folder may be a mount point or a link, so it is filled and not replaced.
    exists = output.is_dir()
    folder = output / _DRAFT if exists else output.with_name(f".{output.name}{_DRAFT}")
    made = [each for each in folder.parents if not each.exists()]
    try:
        with ExitStack() as stack:
            for parent in reversed(made):
                parent.mkdir()
                stack.callback(_remove_if_empty, parent)
            folder.mkdir(exist_ok=True)
            stack.enter_context(_locked(folder, output))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            for left in list(folder.iterdir()):  # by a rescue that was killed
                shutil.rmtree(left) if left.is_dir() else left.unlink()
            if shutil.disk_usage(folder).free < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield folder
            require_free(output)
            for each in list(folder.iterdir()) if exists else [folder]:
                each.rename(output / each.name if exists else output)
    except OSError as error:
        raise _cannot_write(output, error, needed) from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path, output: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refuse(output, "another rescue is writing it; name another folder") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(handle)


def _cannot_write(output: Path, error: OSError, needed: int) -> Zero3Error:
    if error.errno not in _FULL:
        return refuse(output, f"cannot write it ({error.strerror}); name a folder that you can")
    nearest = next(each for each in output.absolute().parents if each.exists())
    free = shutil.disk_usage(output if output.is_dir() else nearest).free
    room = f"its disk has {in_bytes(free)} free" if error.errno == errno.ENOSPC else error.strerror
    problem = f"it needs {in_bytes(needed)} ({needed:,} bytes), and there is no room ({room})"
    return refuse(output, f"{problem}; make room, or name a folder on another disk")
