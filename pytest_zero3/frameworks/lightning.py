"""Lightning's Fabric and Trainer, inside a world that torchrun has already started."""

from __future__ import annotations

import os
from typing import Any

from pytest_zero3.configs.deepspeed import half_precision

_PRECISIONS = {"bf16": "bf16-true", "fp16": "16-true", None: "32-true"}


def _placement(strategy: Any, config: dict[str, Any], device: str) -> dict[str, Any]:
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    precision = _PRECISIONS[half_precision(config)]
    return {
        "strategy": strategy(config=config),
        "accelerator": device,
        "devices": per_node,
        "num_nodes": int(os.environ["WORLD_SIZE"]) // per_node,
        "precision": precision,
    }


def fabric(config: dict[str, Any], device: str, kwargs: dict[str, Any]) -> Any:
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DeepSpeedStrategy

    made = Fabric(**_placement(DeepSpeedStrategy, config, device) | kwargs)
    made.launch()
    return made


def trainer(config: dict[str, Any], device: str, kwargs: dict[str, Any]) -> Any:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import Checkpoint
    from lightning.pytorch.strategies import DeepSpeedStrategy

    callbacks = kwargs.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    defaults = {
        # The Trainer puts this in the config itself, and refuses one that has it.
        "accumulate_grad_batches": config.pop("gradient_accumulation_steps", 1),
        "max_steps": -1 if "max_epochs" in kwargs else 2,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
    }
    return Trainer(**_placement(DeepSpeedStrategy, config, device) | defaults | kwargs)
