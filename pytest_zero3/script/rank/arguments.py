"""Gives a script what the deepspeed launcher would pass, and fits its arguments to this run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Hashable
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import configs, data, diffusion_inputs, liger
from pytest_zero3.script.rank.journal import called_by_script, change, lower, note

#: These are held to the last part of a name, as OpenRLHF has options such as ``--data.max_len``.
_LENGTH = re.compile(r"(model_)?max_((seq|source|target|prompt_seq)_)?len(gth)?|block_size")
#: Numbers of ranks in the options of ms-swift and OpenRLHF.
_GROUPS = re.compile("(sequence_parallel|deepspeed_autotp|ring_attn|(ds_)?tensor_parallel)_size")
#: A step's batch over all ranks, and one rank's micro-batch. The accumulation follows from them.
_BATCHES = {
    "train_batch_size": "micro_train_batch_size",
    "train.batch_size": "train.micro_batch_size",
}
#: After how many steps a script's own loop saves or evaluates.
_INTERVAL = re.compile(
    r"(save|eval(uation)?|validation|checkpoint(ing)?|ckpt)_(steps?|interval|every(_n)?(_steps)?|freq)"
)
_XFORMERS = "enable_xformers_memory_efficient_attention"
#: A stand-in's tokens are characters, and a prompt's template takes some hundreds.
MOST_TOKENS = 512


def act_as_deepspeed() -> None:
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ["LOCAL_SIZE"], os.environ["CROSS_RANK"] = str(here), os.environ["GROUP_RANK"]
    os.environ["CROSS_SIZE"] = str(int(os.environ["WORLD_SIZE"]) // here)


def _allow_default(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Scripts hold their arguments in dataclasses, often one as the default of another."""
    owner, name = args[:2]
    try:
        return wrapped(*args, **kwargs)
    except ValueError:
        given = vars(owner).get(name)
        default = given.default if isinstance(given, dataclasses.Field) else given
        if isinstance(default, list | dict | set | Hashable):
            raise
    note("a dataclass may have a mutable default, as up to Python 3.10")
    setattr(owner, name, dataclasses.field(default_factory=lambda: default))
    return wrapped(*args, **kwargs)


def _named(pattern: re.Pattern[str], options: dict[str, Any]) -> list[str]:
    return [name for name in options if pattern.fullmatch(name.rpartition(".")[2])]


def _shorten(options: dict[str, Any]) -> None:
    for name in _named(_LENGTH, options):
        lower(options, name, MOST_TOKENS)
    for total, micro in _BATCHES.items():
        if isinstance(rows := options.get(micro), int):
            lower(options, total, rows * int(os.environ["WORLD_SIZE"]) * configs.MOST_ACCUMULATION)


def _reach_intervals(options: dict[str, Any], steps: int) -> None:
    """Training then goes on after each, as in the real run. Some keep the number as text."""
    most = max(steps - 1, 1)
    for name in _named(_INTERVAL, options):
        if isinstance(value := options[name], str) and value.isdecimal() and int(value) > most:
            change(options, name, str(most))
        lower(options, name, most)


def install(plan: Plan, device: str) -> None:
    if device == "cpu":
        patching.wrap("no-xformers")(lambda *_: note("torch's attention in place of xformers'"))
    patching.wrap("unhashable-defaults")(_allow_default)

    @patching.wrap("local-rank-argument")
    def parse(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        namespace, rest = wrapped(*args, **kwargs)
        rank = int(os.environ["LOCAL_RANK"])
        if getattr(namespace, "local_rank", rank) != rank and called_by_script("argparse"):
            namespace.local_rank = rank
            note("--local_rank is set, as the deepspeed launcher sets it")
        if plan.tiny and called_by_script("argparse"):
            _shorten(vars(namespace))
            if diffusion_inputs.is_in_use():
                diffusion_inputs.fit_options(plan, vars(namespace), data.posted)
            if plan.steps:
                _reach_intervals(vars(namespace), plan.steps)
        for name in _named(_GROUPS, vars(namespace)):
            configs.fit_group(vars(namespace), name, splits_heads="ring" not in name)
        if device == "cpu":
            liger.turn_off(vars(namespace))
            if getattr(namespace, _XFORMERS, False):
                change(vars(namespace), _XFORMERS, False)
        return namespace, rest
