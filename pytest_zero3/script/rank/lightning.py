"""Fits Lightning's Trainer and Fabric to this world, and gives them the run's config."""

from __future__ import annotations

import math
import os
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import configs
from pytest_zero3.script.rank.journal import change, lower, note


def install(plan: Plan, device: str) -> None:
    @patching.wrap("lightning-config")
    def take_config(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if kwargs.get("config") is not None:
            kwargs["config"] = configs.adopt(plan, kwargs["config"])
        elif plan.config and plan.config_name:
            note(f"{plan.config_name} in place of the config that Lightning would make")
            kwargs["config"] = configs.without_auto(plan.config)
            if kwargs["config"].pop(configs.ACCUMULATION, None):
                note(f"{configs.ACCUMULATION} is dropped, as Lightning refuses it in a config")
        wrapped(*args, **kwargs)
        configs.set_stage(plan, self.config)

    @patching.wrap("lightning-devices")
    def place(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        world = {"devices": here, "num_nodes": int(os.environ["WORLD_SIZE"]) // here}
        for name, value in (world | {"accelerator": device}).items():
            if kwargs.get(name, "auto") not in ("auto", value):
                note(f"Lightning gets {name}={value!r} in place of {kwargs[name]!r}")
            kwargs[name] = value
        wrapped(*args, **kwargs)

    if plan.steps:
        _limit_steps(plan)


def _limit_steps(plan: Plan) -> None:
    steps = plan.steps

    @patching.wrap("lightning-steps")
    def limit(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if plan.checkpoint and (kwargs.get("max_epochs") or 0) > 0:  # The first run used them up.
            change(kwargs, "max_epochs", 2 * kwargs["max_epochs"])
        # Some bugs need a second epoch, or a second save.
        epochs = min(max(kwargs.get("max_epochs") or 1, 1), steps) if plan.tiny else 1
        batches = math.ceil(steps / epochs) * kwargs.get("accumulate_grad_batches", 1)
        if not 0 < kwargs.get("max_steps", -1) <= steps:
            change(kwargs, "max_steps", steps)
        # The epoch ends there too, as that is when validation and the default save come.
        if not isinstance(kwargs.get("limit_train_batches"), int):
            change(kwargs, "limit_train_batches", batches)
        for name in ("limit_train_batches", "val_check_interval"):
            lower(kwargs, name, batches)
        wrapped(*args, **kwargs)
        for callback in self.checkpoint_callbacks:
            lower(vars(callback), "_every_n_train_steps", steps)
            lower(vars(callback), "_every_n_epochs", min(epochs, 2))
