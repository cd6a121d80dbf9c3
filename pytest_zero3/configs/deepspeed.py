"""DeepSpeed configs for tiny models."""

from __future__ import annotations

import ast
import copy
import os
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.configs import deepspeed_json

#: With these even a misspelt key goes under ``zero_optimization``, where DeepSpeed rejects it.
_ZERO_PREFIXES = ("stage3_", "offload_", "reduce_", "allgather_", "zero_hpz_", "zero_quantized_")
_BUCKET = 10_000


@cache
def _zero_keys() -> set[str]:
    """The keys that the installed DeepSpeed reads under ``zero_optimization``.

    They are taken from its source, because importing it would import torch into the controller.
    """
    libraries.require("a DeepSpeed config", "deepspeed")
    spec = find_spec("deepspeed")
    assert spec
    source = Path(str(spec.origin)).parent / "runtime" / "zero" / "config.py"
    keys = set()
    for schema in ast.parse(source.read_bytes()).body:
        if isinstance(schema, ast.ClassDef) and schema.name == "DeepSpeedZeroConfig":
            for field in (each for each in schema.body if isinstance(each, ast.AnnAssign)):
                keywords = getattr(field.value, "keywords", ())
                keys |= {ast.literal_eval(each.value) for each in keywords if each.arg == "alias"}
                keys.add(ast.unparse(field.target))
    return keys


def _merge(base: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        if value is None:
            base.pop(key, None)
        elif isinstance(value, Mapping):
            base[key] = _merge(base[key] if isinstance(base.get(key), dict) else {}, value)
        else:
            base[key] = copy.deepcopy(value)
    return base


def build_config(stage: int, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Build a config under which even tiny tensors are partitioned. See `ZeroWorld.config`."""
    # DeepSpeed's own buckets are gigabytes.
    zero = {"stage": stage, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    if stage == 3:
        zero |= {
            # By default small tensors stay whole, and a broken saver looks right on a tiny model.
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": _BUCKET,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "zero_optimization": zero,
        # torch's optimizers need no compiler.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    for key, value in overrides.items():
        belongs_to_zero = key in _zero_keys() or key.startswith(_ZERO_PREFIXES)
        _merge(config, {"zero_optimization": {key: value}} if belongs_to_zero else {key: value})
    return config


def apply_accelerate_settings(config: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Put settings with the names of accelerate's ``DeepSpeedPlugin`` into a DeepSpeed config."""
    zero = config["zero_optimization"]
    if "zero3_save_16bit_model" in settings:
        zero["stage3_gather_16bit_weights_on_model_save"] = settings["zero3_save_16bit_model"]
    for name in settings.keys() & {"gradient_accumulation_steps", "gradient_clipping"}:
        config[name] = settings[name]
    for part in ("offload_optimizer", "offload_param"):
        if f"{part}_device" in settings:
            zero.setdefault(part, {})["device"] = settings[f"{part}_device"]


def adopt_config(stage: int, given: Mapping[str, Any] | str | Path | None) -> dict[str, Any]:
    """A copy of the user's whole config, or the default one. A stage is filled in if absent."""
    if given is None:
        return build_config(stage, {})
    if isinstance(given, str | os.PathLike):
        config = deepspeed_json.read(given)
    else:
        config = copy.deepcopy(dict(given))
    config.setdefault("zero_optimization", {}).setdefault("stage", stage)
    return config


def half_precision(config: Mapping[str, Any]) -> str | None:
    """Which of ``bf16`` and ``fp16`` the config turns on, if either."""
    return next((k for k in ("bf16", "fp16") if config.get(k, {}).get("enabled") is True), None)
