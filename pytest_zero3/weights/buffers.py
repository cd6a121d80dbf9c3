"""Buffers that differ by rank, as BatchNorm's statistics do. A save holds one rank's copy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from torch import Tensor

#: The buffers of each module as they were when an engine was built around it.
_at_start: WeakKeyDictionary[Any, dict[str, Tensor]] = WeakKeyDictionary()


def _has_peers() -> bool:
    import torch.distributed as dist

    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_same(a: Tensor, b: Tensor) -> bool:
    import torch

    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = (each.to_dense().reshape(-1).contiguous().view(torch.uint8) for each in (a, b))
    return torch.equal(a, b)


def note_start(model: Any) -> None:
    """Remember a model's buffers before it is trained, for `left_to_rank_0`."""
    for module in model.modules():
        held = {k: v for k, v in module.named_buffers(recurse=False) if not v.is_meta}
        if held:
            _at_start[module] = {k: v.detach().to("cpu", copy=True) for k, v in held.items()}


def exchange(own: Mapping[str, Tensor], group: Any) -> dict[str, tuple[Tensor, ...]]:
    """For each of these buffers that differs by rank, get the other copies. This is collective."""
    import torch.distributed as dist

    if not own or not _has_peers():
        return {}
    ranks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, own, group=group)
    others = {
        name: tuple(each[name] for each in ranks if name in each and not _is_same(each[name], mine))
        for name, mine in own.items()
    }
    return {name: copies for name, copies in others.items() if copies}


def left_to_rank_0(model: Any, state: Mapping[str, Tensor]) -> dict[str, None]:
    """The buffers in ``state`` that this rank cannot judge, where no collective may be used.

    They are those that follow from its own batches: running statistics, and whatever else has
    changed since the engine was built. Rank 0 has none, as savers write its copy.
    """
    import torch

    if not _has_peers() or torch.distributed.get_rank() == 0:
        return {}
    found: dict[str, None] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        start = _at_start.get(module, {})
        for name, _ in module.named_buffers(recurse=False):
            if (key := f"{prefix}.{name}".lstrip(".")) not in state:
                continue
            is_statistic = isinstance(module, torch.nn.modules.batchnorm._NormBase)
            if is_statistic or (name in start and not _is_same(start[name], state[key])):
                found[key] = None
    return found
