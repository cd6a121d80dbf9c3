"""Arguments for transformers' Trainer and for trl's trainers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_zero3.configs.deepspeed import half_precision
from pytest_zero3.frameworks.deepspeed import LEARNING_RATE

_SAME_AS_IN_CONFIG = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
}


def training_args(cls: Any, config: dict[str, Any], output: Path, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    from transformers import TrainingArguments

    defaults: dict[str, Any] = {
        "output_dir": output,
        "per_device_train_batch_size": 2,
        "learning_rate": LEARNING_RATE,
        "report_to": [],
        "disable_tqdm": True,
    }
    if "num_train_epochs" not in kwargs:
        defaults["max_steps"] = 2
    # Trainer refuses a config that disagrees with its arguments, so the arguments rule.
    for argument, key in _SAME_AS_IN_CONFIG.items():
        if isinstance(config.get(key), int):
            defaults[argument] = config[key]
        config[key] = "auto"
    if precision := half_precision(config):
        defaults[precision] = True
    for key in ("bf16", "fp16"):
        config.setdefault(key, {"enabled": "auto"})
    options = defaults | kwargs
    options["output_dir"] = str(options["output_dir"])
    return (cls or TrainingArguments)(deepspeed=config, **options)
