"""The true weights of a live model, taken without any saver and without DeepSpeed's gather."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights import buffers
from pytest_zero3.weights.adapters import adapter_weights
from pytest_zero3.weights.base import Spec, StateDict, Weights, require_whole, tie_groups

if TYPE_CHECKING:
    from torch import Tensor

# Known by name, so that none of their libraries has to be imported.
_INNER = {
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "_FabricModule": "module",
    "OptimizedModule": "_orig_mod",
}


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
    """``on_all_ranks`` promises that every rank makes this call, whatever the stage."""
    import torch

    _require_no_model_parallelism(model)
    model = _unwrap(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    state: OrderedDict[str, Any] = OrderedDict()
    copies: dict[int, Tensor] = {}
    group, partitioned = None, False
    # Held to the end of the loop: the id of a freed tensor could be given to another.
    live = model.state_dict(keep_vars=True)
    if hasattr(live, "_metadata"):  # the modules' versions, which load_state_dict reads
        vars(state)["_metadata"] = live._metadata
    for name, value in live.items():
        if not isinstance(value, torch.Tensor):
            state[name] = copy.deepcopy(value)
            continue
        if _is_partitioned(parameters.get(name)):
            value = parameters[name]  # A state-dict hook may have detached it from its partition.
        if id(value) not in copies:
            copies[id(value)] = _whole(name, value)
        if _is_partitioned(value):
            group = value.ds_process_group
            partitioned = True
        state[name] = copies[id(value)]
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    weights = Weights(
        "snapshot",
        {name: Spec.of(tensor) for name, tensor in tensors.items()},
        tensors.__getitem__,
        ties=tie_groups({name: id(tensor) for name, tensor in tensors.items()}),
        per_rank=(
            buffers.exchange(model, tensors, group)
            if partitioned or on_all_ranks
            else buffers.left_to_rank_0(model, tensors)
        ),
        world_size=torch.distributed.get_world_size(group) if partitioned else None,
    )
    return Snapshot(state, weights, adapter_weights(model, weights))


def count_parameters(model: Any, *, trainable_only: bool = False) -> int:
    """The true number of parameters, partitioned or not. A tied weight counts once."""
    return sum(
        _numel(each)
        for each in _unwrap(model).parameters()
        if each.requires_grad or not trainable_only
    )


def _numel(parameter: Any) -> int:
    # bitsandbytes packs 4-bit weights, and keeps their shape aside.
    if shape := getattr(getattr(parameter, "quant_state", None), "shape", None):
        return int(math.prod(shape))
    return int(parameter.ds_numel if _is_partitioned(parameter) else parameter.numel())


def is_model(candidate: object) -> bool:
    return hasattr(candidate, "state_dict") and hasattr(candidate, "named_parameters")


def _unwrap(model: Any) -> Any:
    if not is_model(model):
        raise Zero3Error(f"expected a torch module or an engine, not {type(model).__name__}")
    for cls in type(model).__mro__:
        if cls.__name__ in _INNER:
            return _unwrap(getattr(model, _INNER[cls.__name__]))
    return model


def _require_no_model_parallelism(model: Any) -> None:
    """Refuse a model of which this rank holds only a part, by any scheme other than ZeRO."""
    for module in _unwrap(model).modules():
        classes = {cls.__name__ for cls in type(module).__mro__}
        if "FullyShardedDataParallel" in classes:
            scheme = "FSDP"
        elif "PipelineModule" in classes and getattr(module, "num_stages", 1) > 1:
            scheme = "pipeline parallelism"
        elif "MoE" in classes and getattr(module, "ep_size", 1) > 1:
            scheme = "expert parallelism"
        elif "TensorParallel_Layer" in classes and getattr(module, "tp_world_size", 1) > 1:
            scheme = "tensor parallelism"
        else:
            continue
        raise Zero3Error(
            f"this model is split over the ranks by {scheme}, and only ZeRO's partitions can be "
            "gathered; compare with the state dict of an unsplit model"
        )


def _is_partitioned(parameter: object) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def _whole(name: str, tensor: Any) -> Tensor:
    import torch
    import torch.distributed as dist

    require_whole(name, tensor)
    if tensor.is_meta:
        raise Zero3Error(f"{name!r} is on the meta device and has no values: load the model first")
    if not _is_partitioned(tensor):
        whole: Tensor = tensor.data.to("cpu", copy=True)
        return whole.contiguous() if whole.layout == torch.strided else whole

    part, group = tensor.ds_tensor, tensor.ds_process_group
    size = dist.get_world_size(group)
    if part.numel() * size < tensor.ds_numel or hasattr(part, "ds_quant_scale"):
        raise Zero3Error(
            f"the partition of {name!r} is on NVMe or quantized, which snapshot() cannot read: "
            "test with offload_param on the CPU and without quantized weights"
        )
    if not tensor.ds_numel:
        return torch.empty(tuple(tensor.ds_shape), dtype=part.dtype, device="cpu")
    device = "cuda" if "nccl" in dist.get_backend(group) else "cpu"
    # As bytes, because no backend carries every dtype.
    mine = part.data.to(device).contiguous().view(-1).view(torch.uint8)
    parts = [torch.empty_like(mine) for _ in range(size)]
    dist.all_gather(parts, mine, group=group)
    padded = torch.cat([each.cpu() for each in parts]).view(part.dtype)
    return padded[: tensor.ds_numel].view(tuple(tensor.ds_shape)).clone()
