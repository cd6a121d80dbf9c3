"""Which files a tiny run made, and what it was refused. All its processes share this record."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

#: The nanoseconds of the modification time that a tiny run gives its files, by which later runs
#: recognise them. Any other write ends that. A marker file would clutter the user's checkpoint.
STAMP = 333_000_333

_HUB_FOLDER = re.compile(r"(models|datasets|spaces)--.+")


def is_download(path: Path) -> bool:
    """Whether it lies in a cache of Hub repositories."""
    return any(map(_HUB_FOLDER.fullmatch, path.parent.parts))


def outermost(paths: Iterable[Path]) -> list[Path]:
    """Those that lie in none of the others, in order."""
    given = set(paths)
    return sorted(path for path in given if given.isdisjoint(path.parents))


class Ledger:
    """It lives in the run's scratch folder, as one link per path, so entries need no lock.

    A file's dates say nothing about who made it. Paths have no links among their folders.
    """

    def __init__(self, scratch: str) -> None:
        self._scratch = Path(os.path.realpath(scratch))
        self._entries = self._scratch / "ledger"
        self.refusals_file = self._scratch / "refusals"

    def begin(self) -> None:
        self._entries.mkdir()
        self.refusals_file.touch()

    def _entry(self, path: Path) -> Path:
        return self._entries / hashlib.sha256(os.fsencode(path)).hexdigest()

    def add(self, path: Path) -> None:
        if not path.is_relative_to(self._scratch):
            with contextlib.suppress(FileExistsError):
                self._entry(path).symlink_to(path)

    def owns(self, path: Path) -> bool:
        """Whether this run made it or a folder above it, or an earlier tiny run wrote it."""
        if path.is_relative_to(self._scratch):
            return True
        if any(self._entry(each).is_symlink() for each in (path, *path.parents)):
            return True
        try:
            return path.lstat().st_mtime_ns % 10**9 == STAMP and not path.is_dir()
        except OSError:
            return False

    def paths(self) -> list[Path]:
        return [entry.readlink() for entry in self._entries.iterdir() if entry.is_symlink()]

    def _loan(self, file: Path) -> Path:
        status = file.lstat()
        return self._entries / f"inode-{status.st_dev}-{status.st_ino}"

    def borrow(self, file: Path) -> None:
        """Note that an older file is getting a hard link, whose content is thus not the run's."""
        self._loan(file).touch()

    def is_borrowed(self, file: Path) -> bool:
        return self._loan(file).exists()

    def stamp(self, file: Path) -> None:
        with contextlib.suppress(OSError):
            if not self.is_borrowed(file):
                status = file.lstat()
                times = status.st_atime_ns, status.st_mtime_ns // 10**9 * 10**9 + STAMP
                os.utime(file, ns=times, follow_symlinks=False)

    def refuse(self, message: str) -> None:
        with self.refusals_file.open("a") as file:
            file.write(json.dumps(message) + "\n")

    def refusals(self) -> list[str]:
        """Each once. A script or a program may have caught the error that it got, and gone on."""
        return list(dict.fromkeys(map(json.loads, self.refusals_file.read_text().splitlines())))
