"""Random batches for whatever model an engine holds."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from pytest_zero3.errors import Zero3Error
from pytest_zero3.tiny.inputs import LENGTH, batch_for

#: The size of a batch for a model that has no engine. It is that of the default config.
_ROWS = 2


def _transformers_loss(engine: Any, model: Any, rows: int, device: Any) -> torch.Tensor:
    __tracebackhide__ = True
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
    batch = {
        name: each.to(device, dtype if each.is_floating_point() and name != "labels" else None)
        for name, each in batch_for(model, rows).items()
    }
    output = engine(**batch)
    loss: torch.Tensor | None = getattr(output, "loss", None)
    return _squared_error(output) if loss is None else loss.mean()


def _squared_error(output: Any) -> torch.Tensor:
    tensor: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return (tensor.float() - torch.randn(tensor.shape).to(tensor.device)).square().mean()


def _input_for(layer: nn.Module, rows: int) -> torch.Tensor | None:
    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (rows, LENGTH))
    if isinstance(layer, nn.Linear):
        shape = [layer.in_features]
    elif isinstance(layer, nn.LayerNorm):
        shape = [*layer.normalized_shape]
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        shape = [layer.in_channels, *(size + LENGTH for size in layer.kernel_size)]
    else:
        return None
    return torch.randn(rows, *shape).to(layer.weight.dtype)


def _takes_one_input(model: nn.Module) -> bool:
    try:
        inspect.signature(model.forward).bind(None)
    except TypeError:
        return False
    except ValueError:  # TorchScript's has no signature.
        pass
    return True


def default_loss(engine: Any) -> torch.Tensor:
    """A loss on random data: what a transformers model takes, else what the first layer takes."""
    __tracebackhide__ = True
    is_engine = hasattr(engine, "train_micro_batch_size_per_gpu")
    rows = engine.train_micro_batch_size_per_gpu() if is_engine else _ROWS
    device = engine.device if is_engine else next(engine.parameters()).device
    model = engine.module if is_engine else engine
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if hasattr(model, "main_input_name"):
        return _transformers_loss(engine, model, rows, device)
    for layer in model.modules() if _takes_one_input(model) else ():
        if (batch := _input_for(layer, rows)) is not None:
            return _squared_error(engine(batch.to(device)))
    raise Zero3Error(
        f"zero_world.train cannot tell what a {type(model).__name__} takes as input; "
        "pass loss=lambda engine: engine(YOUR_BATCH).sum()"
    )
