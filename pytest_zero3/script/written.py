"""The sets of weights that a script wrote, and the folders that it made for them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.save_log import Kept, SaveLog, Write
from pytest_zero3.weights.checkpoint import INDEX, Checkpoint
from pytest_zero3.weights.discover import SUFFIXES, discover, may_be_weights
from pytest_zero3.weights.formats.rank_files import RANK_FILE
from pytest_zero3.weights.formats.sharded import SHARD, read_file

_ACCELERATE_STATE = re.compile(r"(random_states|custom_checkpoint)_\d+\.pkl")


@dataclass(frozen=True)
class Written:
    """One set of weights to judge."""

    found: Checkpoint
    #: Where the script put it. For a set that it destroyed, `found` is a copy elsewhere.
    path: Path
    write: Write | None
    kept: Kept | None = None

    @property
    def was_raced(self) -> bool:
        """Whether another rank wrote over it."""
        if not (self.kept and self.write) or self.found.is_raw:
            return False
        return self.kept.fate == "replaced" and self.kept.rank != self.write.rank


def _sets_at(path: Path) -> list[Checkpoint]:
    if _ACCELERATE_STATE.fullmatch(path.name):
        return []
    if path.is_file() and path.suffix not in SUFFIXES:  # torch.save takes any name
        return [Checkpoint(path, read_file)]
    with contextlib.suppress(Zero3Error):
        if path.is_dir() or may_be_weights(path):
            return discover(path)
    return []


def _write_of(path: Path, writes: Mapping[Path, Write]) -> Write | None:
    """The write that made these weights. For an index or rank files, that of one of its files."""
    if path in writes:
        return writes[path]
    folder, pattern = (path.parent, SHARD) if INDEX.fullmatch(path.name) else (path, RANK_FILE)
    parts = [w for p, w in writes.items() if p.parent == folder and pattern.fullmatch(p.name)]
    above = [write for place, write in writes.items() if path.is_relative_to(place)]
    return min(parts or above, key=lambda write: write.rank, default=None)


def world_suffix(stage: int | None, size: int) -> str:
    """What is added to the name of an output folder, where the script runs in several worlds."""
    return f"-zero{stage}-ws{size}"


def move_aside(folder: Path, suffix: str, into: Path | None = None) -> Path:
    """Give a folder a new name that nothing has, and return that."""
    name = f"{folder.name}{suffix}"
    places = (
        (into or folder.parent) / f"{name}{f'-{n}' if n > 1 else ''}" for n in range(1, 10**6)
    )
    place = next(place for place in places if not os.path.lexists(place))
    shutil.move(folder, place)
    return place


@contextlib.contextmanager
def out_of_the_way(paths: Sequence[Path]) -> Iterator[None]:
    """What one run made is neither resumed from nor overwritten by those made meanwhile."""
    moved = {}
    try:
        for path in filter(Path.exists, paths):
            moved[path] = move_aside(path, "-first")
        yield
    finally:
        for path, place in moved.items():
            if path.exists():  # One of those was interrupted.
                move_aside(path, "-trial")
            shutil.move(place, path)


class Writes:
    """What a script wrote, once its world has ended."""

    def __init__(self, plan: Plan) -> None:
        self._tmp = Path(plan.tmp)
        with SaveLog(plan.scratch).held() as self.log:
            self.log.made.add(self._tmp)
            self.log.writes = {p: w for p, w in self.log.writes.items() if plan.is_fresh(p)}

    def new_folders(self) -> list[Path]:
        """The outermost folders that the script made, of those that it wrote weights into."""
        chains = ([*reversed(path.parents), path] for path in self.log.writes)
        tops = (next((each for each in chain if each in self.log.made), None) for chain in chains)
        return [top for top in dict.fromkeys(tops) if top and top.is_dir()]

    def set_aside(self, suffix: str, into: Path | None = None) -> dict[Path, Path]:
        """Rename the new folders, so that the next run neither resumes from them nor mixes in."""
        moves = {}
        for folder in self.outputs():
            moves[folder] = move_aside(folder, suffix, into)
            self.log.follow(folder, moves[folder])
        return moves

    def outputs(self) -> list[Path]:
        """The new folders that a later run would meet again."""
        return [folder for folder in self.new_folders() if folder != self._tmp]

    def sets(self) -> Iterator[Written]:
        """Those that the script destroyed, and then those that are left."""
        for kept in self.log.kept:
            first = next(iter(kept.writes))
            for copy in _sets_at(kept.copies / first.name) if kept.copies else ():
                path = first.parent if copy.is_raw else first.with_name(copy.path.name)
                yield Written(copy, path, _write_of(path, kept.writes), kept)
        places = [*self.new_folders(), *self.log.files()]
        found = (each for path in places for each in _sets_at(path))
        # The hub's cache may be inside an output folder.
        own = {each.path: each for each in found if "/models--" not in str(each.path)}
        for path, each in own.items():
            yield Written(each, path, _write_of(path, self.log.writes))
