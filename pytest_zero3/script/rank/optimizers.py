"""Fused, paged and 8-bit optimizers need a GPU or a compiler, so each becomes torch's AdamW."""

from __future__ import annotations

import inspect
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.rank.journal import note


def _adamw(cls: type[Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    call = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
    call.apply_defaults()
    settings = {k: v for k, v in call.arguments.items() if k in ("lr", "eps", "weight_decay")}
    betas = tuple(call.arguments.get("betas", (0.9, 0.999)))[:2]
    note(f"torch's AdamW in place of {cls.__name__}")
    return torch.optim.AdamW(call.args[1], betas=betas, **settings)


def install() -> None:
    @patching.edit("plain-adamw")
    def replace(module: Any, names: list[str]) -> None:
        for name in names:
            getattr(module, name).__new__ = staticmethod(_adamw)
