"""The verdict on every set of weights that a script wrote."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from pytest_zero3.errors import Zero3Error
from pytest_zero3.repro.written import Outline, Writes
from pytest_zero3.weights.base import Damaged, Spec, Weights
from pytest_zero3.weights.discover import SUFFIXES, Checkpoint
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.judge import Judge
from pytest_zero3.weights.references import Reference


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


def judge(writes: Writes) -> Iterator[SavedWeights]:
    for found in writes.checkpoints():
        write = writes.write_of(found)
        reference = _reference(found, write.outlines) if write and write.outlines else None
        result = Judge(reference, scan=True).result(found, compare=True, needed=found.is_standard)
        is_guess = found.path.is_file() and found.path.suffix not in (*SUFFIXES, ".json")
        if result and not (result.error and is_guess):
            line = _describe(*write.line) if write and write.line else None
            problem = str(result.error) if result.error else None
            yield SavedWeights(found.path, line, result.tensors, tuple(result.findings), problem)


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
