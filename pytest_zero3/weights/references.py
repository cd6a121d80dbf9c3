"""The reference that saved weights are compared with, and which part of it each set must match."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.adapters import adapter_by_names
from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.checkpoint import Checkpoint, NothingSaved
from pytest_zero3.weights.choose import main_weights, read_one
from pytest_zero3.weights.discover import discover
from pytest_zero3.weights.formats.state_dict import read_mapping
from pytest_zero3.weights.manifest import is_model
from pytest_zero3.weights.peft_names import saved_name
from pytest_zero3.weights.snapshots import Snapshot, snapshot


def as_path(source: object) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    if not os.fspath(source) or "\0" in os.fsdecode(source):
        raise Zero3Error(f"{source!r} is not a path; give a checkpoint's file or folder")
    return Path(os.fsdecode(source))


def in_memory(source: object, role: str) -> Weights:
    if isinstance(source, Weights):
        return source
    if isinstance(source, Snapshot):
        return source._weights
    if isinstance(source, Mapping):
        return read_mapping(source)
    hint = "give a state dict, a snapshot or a path"
    if source is None:
        hint += " (a gathered state dict is often None on every rank but 0)"
    elif is_model(source):
        hint = "give its state_dict() or snapshot(model), or the path that it was saved to"
    what = "None" if source is None else f"a {type(source).__name__}"
    raise Zero3Error(f"{role} is {what}; {hint}")


@dataclass
class Reference:
    whole: Weights
    adapters: dict[str, Weights] = field(default_factory=dict)
    """By name, under their saved keys. The one for the top of a folder comes first."""
    path: Path | None = None

    @classmethod
    def of(cls, source: object) -> Reference:
        if path := as_path(source):
            try:
                return replace(cls._on_disk(path), path=path)
            except NothingSaved as error:
                raise Zero3Error(f"the reference {error}") from None
        if is_model(source):
            source = snapshot(source)
        adapters = source._adapters if isinstance(source, Snapshot) else {}
        return cls(in_memory(source, "the reference"), adapters)

    @classmethod
    def _on_disk(cls, path: Path) -> Reference:
        found = discover(path)
        nested = [each for each in found if each.is_adapter and each.folder.parent == path]
        if len(nested) == len(found) > 1 and not nested[0].folder.name.startswith("checkpoint-"):
            adapters = {each.folder.name: read_one(each.path, [each]) for each in nested}
            return cls(next(iter(adapters.values())), adapters)
        whole = read_one(path, found)
        if not whole.is_adapter or whole.path is None:
            return cls(whole)
        adapters = {"default": whole}
        for each in found:
            is_further = each.is_adapter and each.folder.parent == whole.path.parent
            if is_further and not each.folder.name.startswith("checkpoint-"):
                adapters[each.folder.name] = read_one(each.path, [each])
        return cls(whole, adapters)

    def apart_from(self, path: Path, found: list[Checkpoint]) -> list[Checkpoint]:
        """Leave out a reference that lies below the path, so it is not compared with itself."""
        if self.path is None or path.resolve() not in self.path.resolve().parents:
            return found
        own = self.path.resolve()
        return [each for each in found if not each.path.resolve().is_relative_to(own)] or found

    def assign(
        self, path: Path, found: list[Checkpoint]
    ) -> tuple[dict[Path, str | None], list[Path]]:
        """Choose the checkpoints to compare.

        Returns the adapter's name for each, or None for a whole model, and the folders of the
        reference's adapters that were not saved.
        """
        adapters = [each for each in found if each.is_adapter]
        # Further adapters are in subfolders, which must not be taken for rival checkpoints.
        further = [
            each for each in adapters if each.folder.name in self.adapters and each.folder != path
        ]
        homes = [each for each in found if each not in further]
        homes += [
            Checkpoint(folder / "adapter_model.", further[0].reader)
            for folder in {each.folder.parent for each in further}
            if not any(each.is_adapter and each.folder == folder for each in homes)
            and path.is_dir()
        ]
        main = main_weights(path, homes or found)
        if not self.adapters or not main[0].is_adapter:
            return {each.path: None for each in main}, []

        home = main[0].folder
        real = [each for each in main if each in found]
        own = home.resolve().name
        further = [each for each in further if each.folder.parent == home]
        if real and own != "default" and own in self.adapters and not further:
            return {each.path: own for each in real}, []
        plan: dict[Path, str | None] = {each.path: each.folder.name for each in further}
        plan.update({each.path: next(iter(self.adapters)) for each in real})
        lost = (
            [name for name in self.adapters if name not in plan.values()] if path.is_dir() else []
        )
        return plan, [home if name == "default" else home / name for name in lost]

    def view(self, saved: Weights, adapter: str | None) -> Weights:
        """What these saved weights must equal: one adapter, or the whole model."""
        if adapter is not None:
            return self.adapters[adapter]
        if not self.adapters and saved.is_adapter and saved.path:
            names = (saved.path.resolve().parent.name, "default")
            views = (adapter_by_names(self.whole, name) for name in names)
            return next(filter(None, views), self.whole)
        if not self.adapters or self.whole.is_adapter:
            return self.whole
        first = next(iter(self.adapters.values()))
        as_adapter = sum(key in first and key not in self.whole for key in saved)
        as_model = sum(key in self.whole and key not in first for key in saved)
        if as_adapter > as_model or saved.is_adapter:
            return first
        if saved.is_raw:  # Trainer leaves a peft model's frozen base out of these.
            base = frozenset(
                key
                for key in self.whole
                if saved_name(key) == key and not self.adapters.keys() & key.split(".")
            )
            return replace(self.whole, optional=base)
        return self.whole
