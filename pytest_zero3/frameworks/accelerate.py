"""An Accelerator that really uses DeepSpeed, on every rank."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from pytest_zero3.frameworks.config import half_precision


def verify(state: Any) -> None:
    """accelerate falls back to plain DDP, or to a single process, without a word."""
    __tracebackhide__ = True
    size = torch.distributed.get_world_size()
    if state.distributed_type != "DEEPSPEED" or state.num_processes != size:
        raise AssertionError(
            f"accelerate set up {state.distributed_type.value} on {state.num_processes} "
            f"process(es), not DEEPSPEED on {size}; leave out cpu=True and ACCELERATE_USE_CPU"
        )


def accelerator(config: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    from accelerate import Accelerator, DeepSpeedPlugin

    if "gradient_accumulation_steps" in kwargs:
        config["gradient_accumulation_steps"] = kwargs["gradient_accumulation_steps"]
    names = {field.name for field in dataclasses.fields(DeepSpeedPlugin)} & kwargs.keys()
    options = {name: kwargs.pop(name) for name in names - {"gradient_accumulation_steps"}}
    # Beside a config, the plugin would ignore these arguments.
    zero = config["zero_optimization"]
    if "zero3_save_16bit_model" in options:
        zero["stage3_gather_16bit_weights_on_model_save"] = options["zero3_save_16bit_model"]
    if "gradient_clipping" in options:
        config["gradient_clipping"] = options["gradient_clipping"]
    for part in ("offload_optimizer", "offload_param"):
        if f"{part}_device" in options:
            zero.setdefault(part, {})["device"] = options[f"{part}_device"]
    if "deepspeed_plugin" not in kwargs:
        kwargs["deepspeed_plugin"] = DeepSpeedPlugin(**{"hf_ds_config": config, **options})
    kwargs.setdefault("mixed_precision", half_precision(config))
    made = Accelerator(**kwargs)
    verify(made)
    return made
