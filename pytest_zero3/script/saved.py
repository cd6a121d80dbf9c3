"""Checks every set of weights that a script wrote, against the manifest of its model."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.written import Writes
from pytest_zero3.weights.base import Damaged, Weights
from pytest_zero3.weights.checker import Checker
from pytest_zero3.weights.checkpoint import Checkpoint
from pytest_zero3.weights.checks.configs import ConfigCheck
from pytest_zero3.weights.discover import SUFFIXES
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.manifest import Manifest
from pytest_zero3.weights.peft_names import looks_like_lora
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


def check_saved(writes: Writes) -> Iterator[SavedWeights]:
    for found in writes.checkpoints():
        write = writes.write_of(found)
        reference = _reference(found, write.models) if write and write.models else None
        # The live model knows more than a config, and an adapter's base may have been a twin.
        configs = ConfigCheck(quick=reference is not None or found.is_adapter)
        checker = Checker(reference, scan=True, against_config=configs)
        result = checker.result(found, compare=True, needed=found.is_standard)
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


def _reference(found: Checkpoint, models: list[Manifest]) -> Reference | None:
    """The live model that these weights are from, where their names leave no doubt of that."""
    try:
        saved = set() if found.is_raw else set(found.read())
    except (Damaged, NotWeights, Zero3Error):  # Reported when it is judged.
        return None
    fitting = [each for each in models if saved and saved <= each.specs.keys()]
    # A student and its teacher may have the same names.
    if not fitting or any(each.specs != fitting[0].specs for each in fitting):
        return None
    model = fitting[0]
    absent = {name for name in model.specs if not saved.intersection(model.ties.get(name, [name]))}
    whole = Weights("snapshot", model.specs, _no_values, ties=model.ties)
    # A part saved on purpose, under a name of its own, is held to the shapes alone.
    if not found.is_standard and absent.difference(model.buffers):
        return Reference(replace(whole, optional=frozenset(model.specs)))
    # A model may be saved without its adapters.
    adapters = {key for keys in model.adapters.values() for key in keys.own}
    adapters.update(filter(looks_like_lora, absent))
    return Reference(replace(whole, optional=frozenset([*model.ignored_on_save, *adapters])))
