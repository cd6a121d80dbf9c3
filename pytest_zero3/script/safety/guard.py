"""The rules by which a tiny run changes no file that was there before it.

They are applied twice. `rank.writes` does so in Python, which stops the script at the offending
line. `confine` does so to every system call of the script and of the programs that it starts.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NoReturn

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.safety.ledger import Ledger, is_download, outermost
from pytest_zero3.weights.discover import SUFFIXES

_CACHE_FOLDER = re.compile(r"\.cache|__pycache__|\.triton|\.nv|\.locks|fontconfig|torchinductor_.*")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE",
    "TRANSFORMERS_CACHE", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH", "MPLCONFIGDIR", "PYTHONPYCACHEPREFIX",
)  # fmt: skip
_IN_HF_HOME = ("hub", "datasets", "modules", "xet", "assets", "evaluate", "metrics")
#: Caches that lie among other files: bytecode, and what ``datasets`` keeps of a ``map``.
_CACHE_FILE = re.compile(r".*\.pyc|cache-[0-9a-f]+.*\.arrow")
_LOG = re.compile(r"[^.]*|.*\.(log(\.\d+)?|txt|out|err|jsonl|csv|tsv)", re.IGNORECASE)
#: A new file of these names changes what a loader takes from its folder.
_LOADED_BY_NAME = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


class Guard:
    """Each method is called before the change that it names, and raises if that would do harm.

    Paths are absolute. What is allowed to be created goes into the ledger.
    """

    def __init__(self, ledger: Ledger, cwd: str) -> None:
        self._ledger = ledger
        self._cwd = Path(os.path.realpath(cwd))
        roots = [os.environ.get(name) for name in _CACHE_VARIABLES]
        if home := os.environ.get("HF_HOME"):
            roots += [os.path.join(home, name) for name in _IN_HF_HOME]
        self._caches = {Path(os.path.realpath(root)) for root in roots if root}

    def write(self, path: str, flags: int = os.O_WRONLY | os.O_CREAT) -> None:
        """Open a file for writing with these flags. Without ``O_CREAT``, change it in any way."""
        file = Path(os.path.realpath(path))
        if not os.path.lexists(file):
            if flags & os.O_CREAT:
                self.create(str(file))
        elif file.is_file() and not flags & os.O_EXCL:
            if self._ledger.owns(file) and not self._ledger.is_borrowed(file):
                self._ledger.add(file)  # An earlier run's file loses its stamp by this write.
            elif not (self.is_cache(file) or _only_appends(file, flags)):
                self._refuse(file, "replace or change")

    def create(self, path: str) -> None:
        """Make a file, folder or link, unless there is one."""
        if os.path.lexists(place := _entry(path)):
            return
        if not self._ledger.owns(place.parent):
            for weights in _weights_that_depend_on(place):
                if not (self._ledger.owns(weights) or is_download(weights)):
                    self._refuse(weights, f"put a {place.name} beside")
        self._ledger.add(place)

    def remove(self, path: str) -> None:
        """Remove or move away a file, a link, or a folder with all that is in it."""
        for file in files_at(_entry(path)):
            if not (self._ledger.owns(file) or self.is_cache(file)):
                self._refuse(file, "replace or remove")

    def move(self, source: str, target: str) -> None:
        self.remove(source)
        if not os.path.lexists(source):
            return
        place = _entry(target)
        if place.is_dir() and not place.is_symlink() and any(place.iterdir()):
            return  # This fails by itself, and mv tries it before moving into that folder.
        self.remove(target)
        self.create(target)
        self._ledger.add(place)

    def link(self, source: str, target: str) -> None:
        """Make a hard link, through which the old file could be written."""
        if os.path.isfile(source) and not self._ledger.owns(file := Path(os.path.realpath(source))):
            self._ledger.borrow(file)
        self.create(target)

    def is_cache(self, file: Path) -> bool:
        """Whether a library can make this file again. Weights and tokens never count."""
        if file.parts[1:2] in (("proc",), ("sys",)) or _CACHE_FILE.fullmatch(file.name):
            return True
        if file.suffix == ".lock" and os.path.exists(file) and not file.stat().st_size:
            return True
        if file.suffix in SUFFIXES or file.name in ("token", "stored_tokens"):
            return False
        if is_download(file):
            return file.parent.name != "blobs" or file.suffix == ".incomplete"
        # The project itself may lie in a cache folder.
        around = {self._cwd, *self._cwd.parents} if file.is_relative_to(self._cwd) else set()
        return any(
            folder in self._caches or _CACHE_FOLDER.fullmatch(folder.name)
            for folder in file.parents
            if folder not in around
        )

    def made(self, weights: Collection[Path]) -> list[Path]:
        """The outermost paths that the run wrote: in its folder, or on the way to ``weights``."""
        return [
            path
            for path in filter(os.path.lexists, outermost(self._ledger.paths()))
            if any(each.is_relative_to(path) for each in weights) or self._cwd in path.parents
            if not (self.is_cache(path) or self.is_cache(path / "_") or is_download(path / "_"))
        ]

    def stamp(self) -> None:
        """Once the run is over, mark its files, which a later tiny run may load or replace."""
        for path in self._ledger.paths():
            for file in files_at(path):
                if not (self.is_cache(file) or is_download(file)):
                    self._ledger.stamp(file)

    def _refuse(self, file: Path, change: str) -> NoReturn:
        message = (
            f"{file} was there before, and this tiny run would {change} it; "
            "move it away, or have the script write to another folder, such as {tmp}"
        )
        self._ledger.refuse(message)
        raise Zero3Error(message)


def _entry(path: str) -> Path:
    """The path with every link resolved but its last part, which is what gets made or removed."""
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    if name in (".", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(folder), name)


def files_at(path: Path) -> Iterator[Path]:
    """The regular files and links at or below a path. Links are not followed."""
    pending = [path]
    while pending:
        try:
            mode = (each := pending.pop()).lstat().st_mode
            if stat.S_ISDIR(mode):
                pending += each.iterdir()
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield each


def _only_appends(file: Path, flags: int) -> bool:
    """Whether this adds to the end of a log, which is text with a log's name."""
    if flags & os.O_TRUNC or not flags & os.O_APPEND or not _LOG.fullmatch(file.name):
        return False
    with file.open("rb") as stream:
        return b"\0" not in stream.read(4096)


def _weights_that_depend_on(new: Path) -> Iterator[Path]:
    """The weights that would load differently once this file exists."""
    if new.name == "latest":
        yield from new.parent.glob("*/*_states.pt")
    elif _LOADED_BY_NAME.fullmatch(new.name):
        for file in new.parent.glob("*"):
            if file.suffix in SUFFIXES and _LOADED_BY_NAME.fullmatch(file.name):
                yield file
