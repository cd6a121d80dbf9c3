"""Random batches for whatever model an engine holds."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from pytest_zero3.errors import Zero3Error

_LENGTH = 7


def _language_loss(engine: Any, model: Any, rows: int) -> torch.Tensor:
    config = model.config
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    # Above the special tokens: padding has no gradient.
    ids = torch.randint(min(4, text.vocab_size - 1), text.vocab_size, (rows, _LENGTH))
    ids = ids.to(engine.device)
    kind = type(model).__name__
    if kind.endswith("ForSequenceClassification"):
        labels = (
            torch.rand(rows) if config.num_labels == 1 else torch.arange(rows) % config.num_labels
        )
        return engine(input_ids=ids, labels=labels.to(engine.device)).loss  # type: ignore[no-any-return]
    if model.base_model is model:
        decoder = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        return _squared_error(engine(input_ids=ids, **decoder))
    return engine(input_ids=ids, labels=ids).loss  # type: ignore[no-any-return]


def _squared_error(output: Any) -> torch.Tensor:
    tensor: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return (tensor.float() - torch.randn(tensor.shape).to(tensor.device)).square().mean()


def _input_for(layer: nn.Module, rows: int) -> torch.Tensor | None:
    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (rows, _LENGTH))
    if isinstance(layer, nn.Linear):
        shape = [layer.in_features]
    elif isinstance(layer, nn.LayerNorm):
        shape = [*layer.normalized_shape]
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        shape = [layer.in_channels, *(size + _LENGTH for size in layer.kernel_size)]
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
    """A loss on random data: tokens for a transformers model, else what the first layer takes."""
    __tracebackhide__ = True
    rows = engine.train_micro_batch_size_per_gpu()
    model = engine.module
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(model, "main_input_name", None) == "input_ids":
        return _language_loss(engine, model, rows)
    for layer in model.modules() if _takes_one_input(model) else ():
        if (batch := _input_for(layer, rows)) is not None:
            return _squared_error(engine(batch.to(engine.device)))
    raise Zero3Error(
        f"zero_world.train cannot tell what a {type(model).__name__} takes as input; "
        "pass loss=lambda engine: engine(YOUR_BATCH).sum()"
    )
