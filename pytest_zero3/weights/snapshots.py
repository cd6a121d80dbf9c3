"""The true weights of a live model: its `manifest`, and values gathered without any saver."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights import buffers, partitions
from pytest_zero3.weights.adapters import adapter_weights
from pytest_zero3.weights.base import StateDict, Weights
from pytest_zero3.weights.manifest import describe, require_zero_alone, unwrap

if TYPE_CHECKING:
    from torch import Tensor


class Snapshot(StateDict):
    """A model's whole state dict at one moment, on the CPU. Made by :func:`snapshot`.

    Each look-up returns a fresh copy, so that nothing done to it can change the truth.
    """

    def __init__(
        self, state: dict[str, Any], weights: Weights, adapters: dict[str, Weights]
    ) -> None:
        self._state = state
        self._weights = weights
        self._adapters = adapters

    def __getitem__(self, name: str) -> Any:
        value = self._state[name]
        return value.clone() if name in self._weights else copy.deepcopy(value)

    def __contains__(self, name: object) -> bool:
        return name in self._state

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def _plain(self) -> OrderedDict[str, Any]:
        # Not through look-ups, whose copies would untie the tied weights.
        return self._state if isinstance(self._state, OrderedDict) else OrderedDict(self._state)

    def __repr__(self) -> str:
        adapters = f", adapters {', '.join(self._adapters)}" if self._adapters else ""
        return f"<snapshot of {len(self._weights)} tensors{adapters}>"


def snapshot(model: Any) -> Snapshot:
    """Copy a model's state dict, whole, to the CPU. Under ZeRO-3 every rank must call this."""
    return take(model, on_all_ranks=False)


def take(model: Any, on_all_ranks: bool) -> Snapshot:
    """Take a snapshot. ``on_all_ranks`` promises that every rank calls this, whatever the stage."""
    model = unwrap(model)
    live, tensors = live_state(model)
    manifest = describe(model, tensors)
    whole: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        first = manifest.ties.get(name, [name])[0]
        whole[name] = _copy_whole(name, tensor) if first == name else whole[first]

    own_buffers = {name: whole[name] for name in manifest.buffers}
    groups = [partitions.group_of(tensors[name]) for name in manifest.regions]
    weights = Weights(
        "snapshot",
        manifest.specs,
        whole.__getitem__,
        ties=manifest.ties,
        per_rank=(
            buffers.exchange(own_buffers, next(iter(groups), None))
            if groups or on_all_ranks
            else buffers.left_to_rank_0(model, own_buffers)
        ),
        world_size=manifest.world_size,
    )
    state = OrderedDict(
        (name, whole[name] if name in whole else copy.deepcopy(value))
        for name, value in live.items()
    )
    if hasattr(live, "_metadata"):  # the modules' versions, which load_state_dict reads
        vars(state)["_metadata"] = live._metadata
    adapters = {
        name: adapter_weights(model, name, keys, weights)
        for name, keys in manifest.adapters.items()
    }
    return Snapshot(state, weights, adapters)


def live_state(model: Any) -> tuple[Any, dict[str, Tensor]]:
    """An unwrapped model's state dict, and the tensors in it with their partitions."""
    import torch

    require_zero_alone(model)  # before state_dict(), which under FSDP is collective
    live = model.state_dict(keep_vars=True)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A state-dict hook may have detached a parameter from its partition.
    return live, {
        name: parameters[name] if partitions.is_partitioned(parameters.get(name)) else value
        for name, value in live.items()
        if isinstance(value, torch.Tensor)
    }


def _copy_whole(name: str, tensor: Any) -> Tensor:
    import torch

    if tensor.is_meta:
        raise Zero3Error(f"{name!r} is on the meta device and has no values: load the model first")
    if partitions.is_partitioned(tensor):
        return partitions.gather(name, tensor)
    whole: Tensor = tensor.data.to("cpu", copy=True)
    return whole.contiguous() if whole.layout == torch.strided else whole


def count_parameters(model: Any, *, trainable_only: bool = False) -> int:
    """The true number of parameters, partitioned or not. A tied weight counts once."""
    return sum(
        _numel(each)
        for each in unwrap(model).parameters()
        if each.requires_grad or not trainable_only
    )


def _numel(parameter: Any) -> int:
    # bitsandbytes packs 4-bit weights, and keeps their shape aside.
    shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return int(math.prod(shape or partitions.whole_shape(parameter)))
