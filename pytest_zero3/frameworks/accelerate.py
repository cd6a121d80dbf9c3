"""An Accelerator that really uses DeepSpeed, on every rank."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from pytest_zero3.configs.deepspeed import apply_accelerate_settings, half_precision


def verify(state: Any) -> None:
    """Fail if accelerate has silently fallen back to plain DDP or to a single process."""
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

    # Beside a config, the plugin would ignore these arguments.
    apply_accelerate_settings(config, kwargs)
    names = {field.name for field in dataclasses.fields(DeepSpeedPlugin)} & kwargs.keys()
    options = {name: kwargs.pop(name) for name in names - {"gradient_accumulation_steps"}}
    if "deepspeed_plugin" not in kwargs:
        kwargs["deepspeed_plugin"] = DeepSpeedPlugin(**{"hf_ds_config": config, **options})
    kwargs.setdefault("mixed_precision", half_precision(config))
    made = Accelerator(**kwargs)
    verify(made)
    return made
