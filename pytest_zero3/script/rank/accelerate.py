"""Gives accelerate the run's config and stage."""

from __future__ import annotations

from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import choices, configs
from pytest_zero3.script.rank.journal import callers, take_first


def _allow_evaluating(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return next(callers())[1].f_code.co_name == "deepspeed_init" or wrapped(*args, **kwargs)


def install(plan: Plan, device: str) -> None:
    if plan.stage == 0:
        patching.wrap("evaluate-at-stage-0")(_allow_evaluating)

    @patching.wrap("accelerate-config")
    def take_config(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        given, _ = take_first(args, kwargs, "config_file_or_dict")
        wrapped(given if isinstance(given, dict) else configs.adopt(plan, given))

    # Further in, a script's dictionary cannot be told from one that accelerate has made.
    @patching.wrap("accelerate-own-config")
    def take_dictionary(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if isinstance(self.hf_ds_config, dict):
            configs.adopt(plan, self.hf_ds_config)
        wrapped(*args, **kwargs)
        if plan.stage is not None:  # trl and others read this, and not the config.
            self.zero_stage = plan.stage

    @patching.wrap("accelerate-stage")
    def read_stage(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        choices.in_config(plan, self.config)
        configs.set_stage(plan, self.config)
        configs.note_auto(self.config)
        return wrapped(*args, **kwargs)
