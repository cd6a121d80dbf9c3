"""The one record of what a script's ranks write, in the order in which they do it.

It is a file in the run's scratch folder. A rank reads it to learn whether it is about to destroy
weights that have not been judged, whoever wrote them. The controller reads it at the end.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from pytest_zero3.weights.discover import SUFFIXES
from pytest_zero3.weights.formats.rank_files import belongs_to_tag
from pytest_zero3.weights.formats.sharded import SHARD
from pytest_zero3.weights.formats.swap_files import SWAPPED_WEIGHTS

#: The most bytes of replaced and removed weights that one run sets aside.
MOST_KEPT = 4 << 30
_DESCRIPTIONS = ("config.json", "adapter_config.json", "*.index.json")

Fate = Literal["replaced", "removed"]


@dataclass(frozen=True)
class Write:
    rank: int
    #: The script's file and line number.
    line: tuple[str, int] | None
    #: The live model, rank files that are being converted, or a file that is being copied.
    source: Literal["live", "ranks", "copy"] = "live"
    #: The file of the `Moment` at which it was written, if a model was alive.
    moment: str | None = None
    #: The functions that were running, innermost first.
    callers: list[str] = field(default_factory=list)
    #: Whether the file is known to be complete as soon as another rank may touch it.
    in_turn: bool = False
    #: How many of the callers the script's line had called. The others had called that line.
    depth: int | None = None
    #: Where a library saved of its own accord, its file and line number.
    origin: tuple[str, int] | None = None
    #: How many times its rank had called an engine's ``step``.
    steps: int | None = None
    #: Whether a converter of rank files was told to leave out frozen parameters.
    excludes_frozen: bool = False
    #: Whether the script has read saved weights since the last step, so that it may be those.
    may_be_converted: bool = False


@dataclass(frozen=True)
class Kept:
    """The files of one set of weights, as they were before the script destroyed them."""

    writes: dict[Path, Write]
    #: The folder with the copies. None where they were too large to keep.
    copies: Path | None
    fate: Fate
    #: The rank that destroyed them.
    rank: int


@contextlib.contextmanager
def exclusive(file: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading and appending, while no other process or thread has it so."""
    with file.open("a+b") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        yield stream


def _set_name(file: Path) -> Path:
    """The same for all the files of one set of weights."""
    if belongs_to_tag(file.name):
        return file.parent
    return file.with_name(SHARD.sub(r"\g<stem>-shards\g<suffix>", file.name))


class SaveLog:
    """Its attributes are current inside `held`, and only there may the other methods be called."""

    def __init__(self, scratch: str) -> None:
        self._scratch = Path(scratch)
        self._read = 0
        self._kept_bytes = 0
        #: The last write of each file that has not been set aside.
        self.writes: dict[Path, Write] = {}
        self.kept: list[Kept] = []
        #: The folders that the script made, and the new paths that it gave to other programs.
        self.made: set[Path] = set()
        #: The files that a saver was asked for and did not write, or removed again at once.
        self.declined: dict[Path, Write] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[SaveLog]:
        with exclusive(self._scratch / "saves.jsonl") as self._stream:
            self._catch_up()
            yield self

    def _catch_up(self) -> None:
        self._stream.seek(self._read)
        for line in self._stream.readlines():
            if line.endswith(b"\n"):  # Otherwise its rank was killed while writing it.
                self._replay(**json.loads(line))
        self._read = self._stream.tell()

    def _add(self, kind: str, path: Path, **more: object) -> None:
        entry = json.dumps({"kind": kind, "name": path, **more}, default=str)
        self._stream.write(f"{entry}\n".encode())
        self._stream.flush()
        self._catch_up()

    def _replay(self, kind: str, name: str, **more: Any) -> None:
        path = Path(name)
        if kind == "wrote":
            self.writes[path] = Write(**more)
        elif kind == "declined":
            self.writes.pop(path, None)
            self.declined[path] = Write(**more)
        elif kind == "made":
            self.made.add(path)
        elif kind == "moved":
            self.follow(path, Path(more["target"]))
        else:
            writes = {file: self.writes.pop(file) for file in map(Path, more["files"])}
            copies = Path(more["copies"]) if more["copies"] else None
            self.kept.append(Kept(writes, copies, more["fate"], more["rank"]))
            self._kept_bytes += more["size"] if copies else 0

    def follow(self, source: Path, target: Path) -> None:
        """Give new paths to all that was at or below ``source``. This adds nothing to the file."""

        def moved(path: Path) -> Path:
            return target / path.relative_to(source) if path.is_relative_to(source) else path

        self.writes = {moved(path): write for path, write in self.writes.items()}
        self.declined = {moved(path): write for path, write in self.declined.items()}
        self.made = set(map(moved, self.made))

    def wrote(self, path: Path, write: Write) -> None:
        self._add("wrote", path, **asdict(write))

    def decline(self, path: Path, write: Write) -> None:
        self._add("declined", path, **asdict(write))

    def make(self, path: Path) -> None:
        self._add("made", path)

    def move(self, source: Path, target: Path) -> None:
        self._add("moved", source, target=target)

    def files(self) -> list[Path]:
        """Those that may hold weights. Another program may write anything to its paths."""
        return [file for file in self.writes if file not in self.made or file.suffix in SUFFIXES]

    def keep(self, doomed: Path, fate: Fate, rank: int) -> None:
        """Set aside each set of weights with a file at or below a path that is about to go."""
        hit = {_set_name(file) for file in self.files() if file.is_relative_to(doomed)}
        for name in sorted(hit):
            files = [file for file in self.writes if _set_name(file) == name and file.is_file()]
            writes = [self.writes[file] for file in files]
            # Another rank may be in the middle of a file that it opened for itself.
            is_complete = fate == "removed" or all(w.in_turn or w.rank == rank for w in writes)
            if files and is_complete:
                self._copy(files, fate, rank)

    def _copy(self, files: list[Path], fate: Fate, rank: int) -> None:
        folder, copies = files[0].parent, None
        swapped = [*folder.glob(SWAPPED_WEIGHTS)] if belongs_to_tag(files[0].name) else []
        size = sum(file.stat().st_size for file in (*files, *swapped))
        if self._kept_bytes + size <= MOST_KEPT:
            # An adapter is known by the name of its folder.
            copies = Path(tempfile.mkdtemp(prefix="kept-", dir=self._scratch), folder.name or "top")
            copies.mkdir()
            described = (each for name in _DESCRIPTIONS for each in folder.glob(name))
            for file in (*files, *swapped, *described):
                with contextlib.suppress(FileNotFoundError):
                    (copy := copies / file.relative_to(folder)).parent.mkdir(
                        exist_ok=True, parents=True
                    )
                    shutil.copyfile(file, copy)
        self._add("kept", folder, files=files, copies=copies, fate=fate, rank=rank, size=size)
