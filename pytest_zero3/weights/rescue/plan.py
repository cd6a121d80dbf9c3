"""What a rescued folder will hold, before anything is written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.stored import Stored
from pytest_zero3.weights.streaming import stretches

if TYPE_CHECKING:
    from torch import Tensor

#: Holds what was trained outside the model that the configs describe, such as a head beside it.
OTHER_FILE = "other.safetensors"


class Entry(NamedTuple):
    """One tensor to write: the ``key`` of ``source``, in the dtype of ``spec``."""

    spec: Spec
    source: Weights
    key: str

    @classmethod
    def computed(cls, tensor: Tensor) -> Entry:
        spec = Spec.of(tensor)
        return cls(spec, Weights("mapping", {"": spec}, lambda _: tensor), "")

    def stretches(self) -> Iterator[Stored]:
        for _, values in stretches(self.source, self.key):
            yield values.cast(self.spec.dtype)

    def load(self) -> Tensor:
        import torch

        return self.source[self.key].to(getattr(torch, self.spec.dtype))


Entries = dict[str, Entry]


@dataclass
class Export:
    """One set of weights in the folder, with the config that a loader will read beside it."""

    #: Relative to the folder. A model too large for one file becomes shards of this name.
    file: Path
    entries: Entries
    config: dict[str, Any] | None = None

    @property
    def is_adapter(self) -> bool:
        return self.file.name.startswith("adapter_model.")

    def as_weights(self, folder: Path) -> Weights:
        """As a reader would find it once it is written in ``folder``."""
        return Weights(
            "safetensors",
            {key: entry.spec for key, entry in self.entries.items()},
            lambda key: self.entries[key].load(),
            folder / self.file,
            config=None if self.is_adapter else self.config,
            adapter_config=self.config if self.is_adapter else None,
        )


@dataclass
class FolderPlan:
    #: In a few words, such as ``a LORA adapter``.
    what: str
    #: Gives the Python call that loads it from a folder.
    load_with: Callable[[Path], str]
    exports: list[Export] = field(default_factory=list)
    #: The other files, by their names in the folder.
    files: dict[Path, bytes] = field(default_factory=dict)

    def add_other(self, entries: Mapping[str, Entry], notes: list[str]) -> None:
        if entries:
            self.exports.append(Export(Path(OTHER_FILE), dict(entries)))
            notes.append(f"{OTHER_FILE} holds what lies outside that model, as {min(entries)} does")
