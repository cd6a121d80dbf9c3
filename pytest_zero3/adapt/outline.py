"""The names and shapes of the models in training, read with no collective and no hook."""

from __future__ import annotations

from typing import Any

from pytest_zero3.weights.base import Spec, tie_groups


def outline(model: Any) -> dict[str, Any]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }
    tensors = parameters | buffers
    return {
        "specs": {
            name: [list(getattr(tensor, "ds_shape", tensor.shape)), Spec.of(tensor).dtype]
            for name, tensor in tensors.items()
        },
        "buffers": list(buffers),
        "ties": tie_groups({name: id(tensor) for name, tensor in tensors.items()}),
        "optional": list(getattr(model, "_keys_to_ignore_on_save", None) or ()),
    }
