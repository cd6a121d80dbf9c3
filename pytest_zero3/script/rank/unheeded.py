"""Finds what a script asks for and ZeRO drops without an error, so that no save would show it."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.advice.situation import Line, source_before
from pytest_zero3.script.rank.journal import called_by_script, callers, reached, report, script_line
from pytest_zero3.weights.findings import finding

#: transformers loads the weights, or initialises them gathered, after what runs inside these.
_BUILDERS = {"from_pretrained", "_from_config", "post_init", "init_weights"}
#: With None for a default, the code usually goes on to look elsewhere.
_WITH_DEFAULT = re.compile(
    r"""getattr\(\s*([\w.]+)\.config,\s*["'](\w+)["'],\s*(True|False|-?\d[\d.]*)\s*\)"""
)


def install() -> None:
    patching.edit("watch-initialisers")(_watch_fillers)
    patching.wrap("watch-rates")(_schedule)
    patching.edit("watch-engine-config")(_watch_config)


def _watch_fillers(torch: Any, targets: list[str]) -> None:
    """A parameter's ``data`` has none of DeepSpeed's attributes, so the shape must tell."""

    def around(native: Callable[..., Any]) -> Callable[..., Any]:
        def fill(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if "started" in reached and tensor.data.shape == (0,) and called_by_script("torch"):
                is_built = any(frame.f_code.co_name in _BUILDERS for _, frame in callers())
                if not is_built and "grad" not in source_before(script_line(), 1):
                    _report_filled(script_line())
            return native(tensor, *args, **kwargs)

        return fill

    for name in (each.removeprefix("Tensor.") for each in targets):
        setattr(torch.Tensor, name, around(getattr(torch.Tensor, name)))


@cache
def _report_filled(line: Line | None) -> None:
    """It is reported once for each line."""
    lost = finding(
        "stale-values",
        "a placeholder was filled, so the weight keeps its old values",
        cause="ZeRO-3 has partitioned this weight, and writing to its empty tensor does nothing",
        fix="on every rank, do it in deepspeed.zero.GatheredParameters(weight, modifier_rank=0)",
    )
    report("initialised", "a weight", 0, [lost])


def _schedule(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    """A scheduler pairs its rates with the optimizer's groups by their places."""
    groups, rates = scheduler.optimizer.param_groups, getattr(scheduler, "base_lrs", ())
    if len(groups) < len(rates):
        for group, rate in zip(groups, rates, strict=False):
            if group.get("initial_lr", rate) != rate:
                _report_rate(float(group["initial_lr"]), float(rate))
    return wrapped(*args, **kwargs)


@cache
def _report_rate(own: float, taken: float) -> None:
    wrong = finding("wrong-learning-rate", expected=f"{own:g}", found=f"{taken:g}")
    report("scheduled", "a learning rate", 0, [wrong])


def _watch_config(module: Any, _: list[str]) -> None:
    """An engine passes every attribute on to its model but ``config``, which is a dictionary."""

    def read(engine: Any) -> Any:
        frame = sys._getframe(1)
        line = frame.f_code.co_filename, frame.f_lineno
        for owner, name, default in _WITH_DEFAULT.findall(source_before(line, 1)):
            first, *rest = owner.split(".")
            scope = {**frame.f_globals, **frame.f_locals}
            asked = reduce(lambda each, part: getattr(each, part, None), rest, scope.get(first))
            meant = getattr(getattr(engine.module, "config", None), name, None)
            if asked is engine and meant not in (None, ast.literal_eval(default)):
                _report_setting(line, name, repr(meant), default)
        if "config" not in vars(engine):
            raise AttributeError("config")
        return vars(engine)["config"]

    module.DeepSpeedEngine.config = property(read, lambda e, value: vars(e).update(config=value))


@cache
def _report_setting(line: Line, name: str, meant: str, default: str) -> None:
    wrong = finding("wrong-setting", keys=(name,), expected=meant, found=default)
    report("read", "a setting of the model", 0, [wrong], line)
