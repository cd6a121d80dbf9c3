"""The verdict on every set of weights that a script wrote."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from pytest_zero3.adapt.plan import STAMP, Plan
from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Damaged, Spec, Weights
from pytest_zero3.weights.discover import SUFFIXES, Checkpoint, discover, may_be_weights
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.formats.sharded import read_file
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.judge import Judge
from pytest_zero3.weights.references import Reference
from pytest_zero3.world.records import JobResult

Outline = dict[str, Any]

_ACCELERATE_STATE = re.compile(r"(random_states|custom_checkpoint)_\d+\.pkl")


@dataclass(frozen=True)
class SavedWeights:
    """One set of weights that a script wrote: a file, an index, or a folder of rank files."""

    path: Path
    #: The line of the script that wrote it, as ``train.py:12: trainer.train()``, if that is known.
    line: str | None
    tensors: int | None
    findings: tuple[Finding, ...]
    #: Why it could not be judged, or None.
    problem: str | None = None


@dataclass(frozen=True)
class _Write:
    line: tuple[str, int] | None
    #: The models in training at that moment.
    outlines: list[Outline]


class Writes:
    """What the ranks said that they wrote, and the folders that they made."""

    def __init__(self, result: JobResult, plan: Plan, tmp: Path) -> None:
        self._plan, self._tmp = plan, tmp
        self._writes: dict[Path, _Write] = {}
        self._made = {tmp}
        moves = []
        for record in result.ranks:
            outlines: list[Outline] = []
            for event in record.events:
                match event["event"]:
                    case "models":
                        outlines = event["outlines"]
                    case "wrote":
                        self._writes[Path(event["path"])] = _Write(event["line"], outlines)
                    case "ran":
                        for path in map(Path, event["paths"]):
                            self._writes.setdefault(path, _Write(event["line"], []))
                            self._made.add(path)
                    case "made":
                        self._made.add(Path(event["path"]))
                    case "moved":
                        moves.append((Path(event["source"]), Path(event["path"])))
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
                    (into or folder.parent) / f"{name}{f'-{n}' * (n > 1)}" for n in range(1, 10**6)
                )
                moves[folder] = next(place for place in places if not os.path.lexists(place))
                shutil.move(folder, moves[folder])
                self._move(folder, moves[folder])
        return moves

    def stamp(self) -> None:
        """Mark a tiny run's files, which a later one may then load or replace."""
        for file in self._files():
            with contextlib.suppress(OSError):
                status = file.stat()
                os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns // 10**9 * 10**9 + STAMP))

    def _files(self) -> Iterator[Path]:
        for path in self._writes:
            yield from filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])

    def judge(self) -> Iterator[SavedWeights]:
        for found in self._checkpoints():
            write = self._write_of(found)
            reference = _reference(found, write.outlines) if write else None
            result = Judge(reference, scan=True).result(
                found, compare=True, needed=found.is_standard
            )
            is_guess = found.path.is_file() and found.path.suffix not in (*SUFFIXES, ".json")
            if result and not (result.error and is_guess):
                line = _describe(*write.line) if write and write.line else None
                problem = str(result.error) if result.error else None
                yield SavedWeights(
                    found.path, line, result.tensors, tuple(result.findings), problem
                )

    def _checkpoints(self) -> list[Checkpoint]:
        found: list[Checkpoint] = []
        for path in [*self.new_folders(), *self._writes]:
            if _ACCELERATE_STATE.fullmatch(path.name):
                continue
            if path.is_file() and path.suffix not in SUFFIXES:  # torch.save takes any name
                found += [Checkpoint(path, read_file)] * (path not in self._made)
            elif path.is_dir() or may_be_weights(path):
                with contextlib.suppress(Zero3Error):
                    found += discover(path)
        # The hub's cache may be inside an output folder.
        own = (each for each in found if "/models--" not in str(each.path))
        return list({each.path: each for each in own}.values())

    def _write_of(self, found: Checkpoint) -> _Write | None:
        """For an index or a folder of rank files, that of a file beside or in it."""
        near = (w for p, w in self._writes.items() if p.parent == found.folder)
        above = (w for p, w in self._writes.items() if found.path.is_relative_to(p))
        return self._writes.get(found.path) or next(near, None) or next(above, None)


def _describe(filename: str, number: int) -> str:
    name = filename.removeprefix(os.getcwd() + os.sep)
    linecache.checkcache(filename)
    return f"{name}:{number}: {linecache.getline(filename, number).strip()}"


def _no_values(name: str) -> NoReturn:
    raise KeyError(name)


def _reference(found: Checkpoint, outlines: list[Outline]) -> Reference | None:
    """The live model that these weights are from, where their names leave no doubt of that."""
    try:
        saved = set() if found.is_raw else set(found.read())
    except (Damaged, NotWeights, Zero3Error):  # Reported when it is judged.
        return None
    fitting = [each for each in outlines if saved and saved <= each["specs"].keys()]
    # A student and its teacher may have the same names.
    if not fitting or any(each["specs"] != fitting[0]["specs"] for each in fitting):
        return None
    outline = fitting[0]
    specs = {name: Spec(tuple(shape), dtype) for name, (shape, dtype) in outline["specs"].items()}
    ties = {name: tuple(names) for name, names in outline["ties"].items()}
    absent = {name for name in specs if not saved.intersection(ties.get(name, [name]))}
    whole = Weights("snapshot", specs, _no_values, ties=ties)
    # A part saved on purpose, under a name of its own, is held to the shapes alone.
    if not found.is_standard and absent - set(outline["buffers"]):
        return Reference(replace(whole, optional=frozenset(specs)))
    adapters = (name for name in absent if "lora" in name)
    return Reference(replace(whole, optional=frozenset([*outline["optional"], *adapters])))
