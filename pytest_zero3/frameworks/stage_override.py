"""Makes a script train at the test's ZeRO stage, whatever its own config says.

Frameworks read the stage early, to decide whether models are built partitioned, so it is changed
where each of them takes the config in, and last in DeepSpeed itself.
"""

from __future__ import annotations

import copy
import inspect
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from pytest_zero3.frameworks.config import read_config
from pytest_zero3.frameworks.shims import LIGHTNING_STRATEGIES


def install(stage: int) -> None:
    def restage(config: dict[str, Any]) -> None:
        if not isinstance(config.get("zero_optimization"), dict):
            config["zero_optimization"] = {}
        config["zero_optimization"]["stage"] = stage

    def before_accelerate_reads(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        restage(self.config)
        return wrapped(*args, **kwargs)

    def after_lightning_reads(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        restage(self.config)

    def on_initialize(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        namespace = call.get("args")
        given = call.get("config") or call.get("config_params")
        config = given or getattr(namespace, "deepspeed_config", None)
        if isinstance(config, str | Path) and Path(config).is_file():
            config = read_config(config)
        # An engine that does not train, such as a reference model's, keeps the stage it was given.
        trains = any(call.get(name) is not None for name in ("optimizer", "model_parameters"))
        if isinstance(config, dict) and (trains or "optimizer" in config):
            call["config"] = copy.deepcopy(config)
            restage(call["config"])
            if namespace is not None and not given:
                call["args"] = copy.copy(namespace)
                call["args"].deepspeed_config = None
        return wrapped(**call)

    def patch(module_name: str, name: str, wrapper: Any) -> None:
        register_post_import_hook(lambda m: wrap_function_wrapper(m, name, wrapper), module_name)

    patch("deepspeed", "initialize", on_initialize)
    patch(
        "accelerate.utils.deepspeed",
        "HfDeepSpeedConfig.set_stage_and_offload",
        before_accelerate_reads,
    )
    for module_name in LIGHTNING_STRATEGIES:
        patch(module_name, "DeepSpeedStrategy.__init__", after_lightning_reads)
