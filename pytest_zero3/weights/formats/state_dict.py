"""A state dict, in memory or in a file that ``torch.save`` wrote."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.base import Piece, Spec, Weights, require_whole, tie_groups
from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats.files import refuse
from pytest_zero3.weights.formats.pickled_names import pickled_names
from pytest_zero3.weights.formats.unpickle import Inert, unpickle
from pytest_zero3.weights.mapped import copy_out
from pytest_zero3.weights.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor

_NESTS = ("state_dict", "module", "model", "model_state_dict")
_PARAMETER = re.compile(r"\.(weight|bias)$")
_MOST_DEPTH = 8
_MOST_PARTS = 8
_BLOAT_FLOOR = 16_384


class NotWeights(Exception):
    """The file loads, but holds something else, such as an optimizer's state."""


def read_mapping(mapping: Mapping[Any, Any]) -> Weights:
    return _weights("mapping", dict(_tensors(_innermost(mapping))), lambda tensor: tensor.cpu())


def read_torch_file(path: Path) -> Weights:
    content, copy = unpickle(path)
    if isinstance(content, Inert):
        _refuse_pickled_model(path)
    if isinstance(content, list | tuple):
        content = _named(content)
    if not isinstance(content, Mapping) or "param_groups" in content:
        raise NotWeights
    state = _innermost(content)
    tensors = dict(_tensors(state))
    if content and state is content and _is_only_state(tensors):
        if any(isinstance(value, Inert) for value in content.values()):
            _refuse_pickled_model(path)
        if _lost_nest(content):
            tensors = {}
        elif not tensors:
            raise NotWeights
    weights = _weights("torch", tensors, copy)
    weights.path, weights.torch_files = path, (path,)
    weights.pieces = lambda name: in_place(tensors[name], path, copy)
    weights.findings += _bloat(tensors) + _lost_copies(content, state, tensors)
    return weights


def _named(parts: Sequence[Any]) -> Mapping[str, Any] | None:
    """``(state_dict, epoch)`` and its like, as a dict. A list of a data set's rows has no such."""
    for place, each in enumerate(parts[:_MOST_PARTS]):
        if isinstance(each, Mapping) and any(_PARAMETER.search(str(key)) for key in each):
            others = {str(n): part for n, part in enumerate(parts[:_MOST_PARTS]) if n != place}
            return {"state_dict": each, **others}
    return None


def in_place(tensor: Tensor, path: Path, copy: Callable[[Tensor], Tensor]) -> list[Piece] | None:
    """A tensor of a torch file as one piece, if its values lie there in order."""
    import torch

    is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    if is_plain and tensor.is_contiguous():
        return [Piece(Stored.of(tensor, is_mapped=copy is copy_out), path)]
    return None


def _refuse_pickled_model(path: Path) -> None:
    """Its parameters went with the object that held them, so there is nothing to judge."""
    if any(name.startswith("torch._utils._rebuild_parameter") for name in pickled_names(path)):
        raise refuse(path, "it holds a pickled model object; save its state_dict() instead")


def _lost_nest(content: Mapping[Any, Any]) -> bool:
    """Whether None stands for the state dict, as a gather gives on every rank but 0."""
    return any(key in content and content[key] is None for key in _NESTS)


def _is_only_state(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are at most counters, a loss and random state."""
    return not any(each.is_floating_point() and each.dim() for each in tensors.values())


def _lost_copies(
    content: Mapping[Any, Any], state: Mapping[Any, Any], tensors: Mapping[str, Tensor]
) -> list[Finding]:
    """Find placeholders in other weights that are beside them, such as an average or a head."""
    if state is content:
        return []
    whole = {key for key, tensor in tensors.items() if tensor.numel()}
    beside = {name: value for name, value in content.items() if name not in _NESTS}
    lost = [
        key
        for key, tensor in _tensors(beside)
        if tensor.shape == (0,)
        and (
            _PARAMETER.search(key)
            or any(key.split(".", cut)[-1] in whole for cut in range(1, key.count(".") + 1))
        )
    ]
    return [finding("empty-tensors", keys=lost, found="[0]")] if lost else []


def _innermost(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    for _ in range(_MOST_DEPTH):
        nest = next((key for key in _NESTS if isinstance(state.get(key), Mapping)), None)
        if nest is None:
            break
        state = state[nest]
    return state


def _tensors(state: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, those of inner dicts under dotted names. Other values are not weights."""
    import numpy
    import torch

    pending, seen = [("", state)], {id(state)}
    for prefix, mapping in pending:
        for key, value in mapping.items():
            if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
                value = torch.from_numpy(value.copy())
            if isinstance(value, torch.Tensor):
                require_whole(f"{prefix}{key}", value)
                yield f"{prefix}{key}", value.detach()
            elif isinstance(value, Mapping) and id(value) not in seen:
                seen.add(id(value))
                if "param_groups" not in value and not str(key).endswith("_extra_state"):
                    pending.append((f"{prefix}{key}.", value))


def _weights(format: str, tensors: dict[str, Tensor], copy: Callable[[Tensor], Tensor]) -> Weights:
    specs = {name: Spec.of(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.is_meta:  # It has a shape but no values, which makes it a placeholder too.
            specs[name] = specs[name]._replace(shape=(0,))
    places = {
        name: (tensor.data_ptr(), specs[name], tensor.stride())
        for name, tensor in _dense(tensors).items()
    }

    def load(name: str) -> Tensor:
        return copy(tensors[name]) if name in places else tensors[name]

    return Weights(format, specs, load, ties=tie_groups(places))


def _dense(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Select the tensors that are a plain, non-empty run of memory."""
    import torch

    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta
    }


def _bloat(tensors: dict[str, Tensor]) -> list[Finding]:
    sizes: dict[int, int] = {}
    views: dict[int, dict[str, Tensor]] = {}
    for name, tensor in _dense(tensors).items():
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        views.setdefault(storage.data_ptr(), {})[name] = tensor
    used = {
        start: min(sizes[start], sum({t.data_ptr(): t.nbytes for t in named.values()}.values()))
        for start, named in views.items()
    }
    needed, stored = sum(used.values()), sum(sizes.values())
    if stored < 1.5 * needed + _BLOAT_FLOOR:
        return []
    keys = [name for start in views if used[start] < sizes[start] for name in views[start]]
    message = f"the file stores {stored:,} bytes for {needed:,} bytes of tensors"
    return [finding("bloated-file", message, keys=keys)]
