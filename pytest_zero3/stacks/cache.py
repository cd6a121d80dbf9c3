"""The cache folder: entries named after their content, which appear whole or not at all."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from pytest_zero3.errors import Zero3Error


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def default_folder() -> Path:
    if chosen := os.environ.get("ZERO3_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-zero3"


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    # Not the folder itself, as NFS locks only what is open for writing.
    with (folder / ".lock").open("a") as lock:
        fcntl.flock(lock, mode)
        yield


class Cache:
    """The cache folder. Use it as a context manager: while any process is inside, `clean` refuses.

    Everything lives in one subfolder of ours, so that cleaning cannot touch what else the user
    keeps in the folder they chose.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or default_folder()).resolve()
        self.root = self.folder / "stacks-v1"
        self._users: IO[str] | None = None

    def __enter__(self) -> Cache:
        self._users = self._open_lock()
        fcntl.flock(self._users, fcntl.LOCK_SH)
        self._clear_abandoned_drafts()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._users:
            self._users.close()

    def _open_lock(self) -> IO[str]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            return self.root.with_suffix(".lock").open("a")
        except OSError as error:
            raise Zero3Error(
                f"cannot use the cache {self.folder}: {error.strerror}; "
                "set ZERO3_CACHE_DIR to a folder that you can write"
            ) from None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's file system, removed afterwards."""
        with ExitStack() as held:
            with self._drafts() as drafts:
                made = tempfile.TemporaryDirectory(dir=drafts, ignore_cleanup_errors=True)
                held.enter_context(_locked(Path(made.name), fcntl.LOCK_EX))
            yield Path(held.enter_context(made))

    @contextmanager
    def _drafts(self) -> Iterator[Path]:
        """Lock the parent of all scratch folders, so that nobody else makes or clears one."""
        (drafts := self.root / "tmp").mkdir(parents=True, exist_ok=True)
        with _locked(drafts, fcntl.LOCK_EX):
            yield drafts

    def _clear_abandoned_drafts(self) -> None:
        """Remove the scratch folders of killed processes. One that is in use is locked."""
        with self._drafts() as drafts:
            for draft in drafts.iterdir():
                with suppress(OSError), _locked(draft, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(draft)

    def entry(self, kind: str, key: str, make: Callable[[Path], object]) -> Path:
        """The folder ``kind/key``. If it is missing, `make` fills a draft that is then renamed."""
        path = self.root / kind / key
        if not path.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"), self.scratch() as scratch:
                if not path.is_dir():
                    draft = scratch / key
                    draft.mkdir()
                    make(draft)
                    draft.rename(path)
        return path

    def entries(self, kind: str) -> list[Path]:
        return sorted(path for path in (self.root / kind).glob("*") if path.is_dir())

    def clean(self) -> int:
        """Remove everything, and return how many environments that was."""
        with self._open_lock() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Zero3Error(
                    f"another zero3 is using {self.folder}; clean it when that has ended"
                ) from None
            count = len(self.entries("envs"))
            # Renamed first: an interrupt must not leave half of an entry under its own name.
            trash = self.root.with_suffix(".trash")
            if trash.exists():
                shutil.rmtree(trash)
            if self.root.exists():
                shutil.rmtree(self.root.rename(trash))
        return count
