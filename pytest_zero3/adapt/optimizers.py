"""Fused, paged and 8-bit optimizers need a GPU or a compiler, so torch's AdamW stands in."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

from wrapt import register_post_import_hook

from pytest_zero3.adapt.journal import TRAINING_ARGUMENTS, note, patch

_CLASSES = {
    "deepspeed.ops.adam.fused_adam": "FusedAdam",
    "deepspeed.ops.adam.cpu_adam": "DeepSpeedCPUAdam",
    "deepspeed.ops.lamb.fused_lamb": "FusedLamb",
    "deepspeed.ops.lion.fused_lion": "FusedLion",
    "deepspeed.ops.lion.cpu_lion": "DeepSpeedCPULion",
    "bitsandbytes.optim.optimizer": "Optimizer8bit",
}
_NEEDS_GPU = re.compile(r"paged|bnb|apex|\dbit|npu|xla")


def _adamw(cls: type[Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    call = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
    call.apply_defaults()
    settings = {k: v for k, v in call.arguments.items() if k in ("lr", "eps", "weight_decay")}
    betas = tuple(call.arguments.get("betas", (0.9, 0.999)))[:2]
    note(f"torch's AdamW in place of {cls.__name__}")
    return torch.optim.AdamW(call.args[1], betas=betas, **settings)


def _replace(name: str, module: Any) -> None:
    getattr(module, name).__new__ = staticmethod(_adamw)


def install() -> None:
    for module, name in _CLASSES.items():
        register_post_import_hook(functools.partial(_replace, name), module)

    @patch(*TRAINING_ARGUMENTS)
    def choose(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if _NEEDS_GPU.search(name := str(getattr(self.optim, "value", self.optim))):
            self.optim = "adamw_torch"
            note(f"adamw_torch in place of {name}")
        wrapped(*args, **kwargs)
