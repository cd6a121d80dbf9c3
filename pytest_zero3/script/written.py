"""The weights files that a script wrote, and the folders that it made for them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import Plan
from pytest_zero3.weights.checkpoint import Checkpoint
from pytest_zero3.weights.discover import SUFFIXES, discover, may_be_weights
from pytest_zero3.weights.formats.sharded import read_file
from pytest_zero3.weights.manifest import Manifest
from pytest_zero3.world.records import JobResult

_ACCELERATE_STATE = re.compile(r"(random_states|custom_checkpoint)_\d+\.pkl")


@dataclass(frozen=True)
class Write:
    #: The script's file and line number.
    line: tuple[str, int] | None
    #: The models in training at that moment.
    models: list[Manifest]


class Writes:
    """What a script wrote, put together from the events of its ranks."""

    def __init__(self, result: JobResult, plan: Plan) -> None:
        self._tmp = Path(plan.tmp)
        self._writes: dict[Path, Write] = {}
        self._made = {self._tmp}
        moves = []
        for record in result.ranks:
            models: list[Manifest] = []
            for event in record.events:
                if event["kind"] == "models":
                    models = list(map(Manifest.from_json, event["manifests"]))
                elif event["kind"] == "wrote":
                    self._writes[Path(event["path"])] = Write(event["line"], models)
                elif event["kind"] == "ran":
                    for path in map(Path, event["paths"]):
                        self._writes.setdefault(path, Write(event["line"], []))
                        self._made.add(path)
                elif event["kind"] == "made":
                    self._made.add(Path(event["folder"]))
                elif event["kind"] == "moved":
                    moves.append((Path(event["source"]), Path(event["target"])))
        for source, target in moves:
            self._move(source, target)
        self._writes = {p: w for p, w in self._writes.items() if plan.is_fresh(p)}

    def _move(self, source: Path, target: Path) -> None:
        def moved(path: Path) -> Path:
            return target / path.relative_to(source) if path.is_relative_to(source) else path

        self._writes = {moved(path): write for path, write in self._writes.items()}
        self._made = set(map(moved, self._made))

    def new_folders(self) -> list[Path]:
        """The outermost folders that the script made, of those that it wrote weights into."""
        chains = ([*reversed(path.parents), path] for path in self._writes)
        tops = (next((each for each in chain if each in self._made), None) for chain in chains)
        return [top for top in dict.fromkeys(tops) if top and top.is_dir()]

    def set_aside(self, suffix: str, into: Path | None = None) -> dict[Path, Path]:
        """Rename the new folders, so that the next run neither resumes from them nor mixes in."""
        moves = {}
        for folder in self.new_folders():
            if folder != self._tmp:
                name = f"{folder.name}{suffix}"
                places = (
                    (into or folder.parent) / f"{name}{f'-{n}' if n > 1 else ''}"
                    for n in range(1, 10**6)
                )
                moves[folder] = next(place for place in places if not os.path.lexists(place))
                shutil.move(folder, moves[folder])
                self._move(folder, moves[folder])
        return moves

    def checkpoints(self) -> list[Checkpoint]:
        found: list[Checkpoint] = []
        for path in [*self.new_folders(), *self._writes]:
            if _ACCELERATE_STATE.fullmatch(path.name):
                continue
            if path.is_file() and path.suffix not in SUFFIXES:  # torch.save takes any name
                found += [] if path in self._made else [Checkpoint(path, read_file)]
            elif path.is_dir() or may_be_weights(path):
                with contextlib.suppress(Zero3Error):
                    found += discover(path)
        # The hub's cache may be inside an output folder.
        own = (each for each in found if "/models--" not in str(each.path))
        return list({each.path: each for each in own}.values())

    def write_of(self, found: Checkpoint) -> Write | None:
        """The write that made these weights. For an index or rank files, that of a file nearby."""
        near = (w for p, w in self._writes.items() if p.parent == found.folder)
        above = (w for p, w in self._writes.items() if found.path.is_relative_to(p))
        return self._writes.get(found.path) or next(near, None) or next(above, None)
