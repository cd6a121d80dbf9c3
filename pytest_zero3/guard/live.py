"""The live model as one rank has it: every key and shape, and only its own values."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights import partitions
from pytest_zero3.weights.adapters import adapter_weights
from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.manifest import describe, unwrap
from pytest_zero3.weights.references import Reference
from pytest_zero3.weights.snapshots import live_state

if TYPE_CHECKING:
    from torch import Tensor


class Live:
    """Its references give the model's own tensors, uncopied, and a meta one for each partitioned.

    `key_of` leads from what a reference gives back to the model's key.
    """

    def __init__(self, model: Any) -> None:
        self.model = unwrap(model)
        self.tensors = live_state(self.model)[1]
        self.manifest = describe(self.model, self.tensors)
        self.buffers = frozenset(self.manifest.buffers)
        self._given = {key: self._stand_in(key) for key in self.tensors}
        self._keys = {id(tensor): key for key, tensor in self._given.items()}
        self.whole = Weights(
            "snapshot",
            self.manifest.specs,
            self._given.__getitem__,
            ties=self.manifest.ties,
            world_size=self.manifest.world_size,
        )

    def _stand_in(self, key: str) -> Tensor:
        tensor = partitions.local_values(self.tensors[key])
        if key in self.manifest.regions:
            return tensor.new_empty(self.manifest.specs[key].shape, device="meta")
        return tensor

    def key_of(self, tensor: Tensor) -> str | None:
        """None for a tensor that was computed from several, as a prompt is."""
        return self._keys.get(id(tensor))

    @cached_property
    def for_exports(self) -> Reference:
        adapters = {
            name: adapter_weights(self.model, name, keys, self.whole)
            for name, keys in self.manifest.adapters.items()
        }
        return Reference(self.whole, adapters)

    def for_rank_files(self, *, may_lack_frozen: bool) -> Reference:
        """Trainer leaves a peft model's frozen parameters out of rank files, and others may."""
        if not (may_lack_frozen or self.manifest.adapters or _holds_peft_model(self.model)):
            return Reference(self.whole)
        frozen = (key for key, each in self.tensors.items() if not each.requires_grad)
        return Reference(replace(self.whole, optional=frozenset(frozen) - self.buffers))


def _holds_peft_model(model: Any) -> bool:
    return any("peft_config" in vars(module) for module in model.modules())
