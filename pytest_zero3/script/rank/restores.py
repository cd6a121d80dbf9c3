"""Holds an engine's weights to the checkpoint that it restored, and to its optimizer's copy.

Each rank checks its own part, so this takes no collective.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.advice.known import OF_LATEST, RESUMED
from pytest_zero3.script.moments import MOST_VALUES
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import gradients, splits
from pytest_zero3.script.rank.journal import mark, note, report
from pytest_zero3.script.rank.lending import on_cpu
from pytest_zero3.script.rank.live import Models
from pytest_zero3.script.rank.masters import shares
from pytest_zero3.unsharded import unsharded
from pytest_zero3.weights import partitions, read_weights
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.findings import finding
from pytest_zero3.weights.snapshots import count_parameters


def install(plan: Plan, models: Models) -> None:
    @patching.wrap("watch-restores")
    def restore(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
        with models.restoring():
            result = wrapped(*args, **kwargs)
        call = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        gradients.follow_checkpoint(engine)
        if not result[0]:
            note(f"load_checkpoint found nothing in {call['load_dir']}, and restored nothing")
            return result
        mark(RESUMED)
        if count_parameters(engine.module) <= MOST_VALUES:
            is_part = bool(call.get("load_module_only"))
            _check_restored(engine.module, os.path.dirname(result[0]), is_part)
        return result

    #: The ids of the parameters whose fp32 copy was set, which their next step takes over.
    renewed: set[int] = set()

    @patching.wrap("watch-set-masters")
    def set_master(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        renewed.add(id(args[0] if args else kwargs["param"]))
        return wrapped(*args, **kwargs)

    @patching.wrap("watch-master-weights")
    def step(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
        if (plan.tiny or not engine.global_steps) and engine.is_gradient_accumulation_boundary():
            _check_masters(engine, renewed)
            renewed.difference_update(map(id, engine.module.parameters()))
        return wrapped(*args, **kwargs)


def _is_copy(values: Any, source: Any) -> bool:
    """Whether they are the source's values, as some 16-bit or 32-bit dtype has rounded them."""
    torch, values = sys.modules["torch"], on_cpu(values)
    casts = (on_cpu(source).to(each) for each in (values.dtype, torch.bfloat16, torch.float16))
    return any(values.allclose(c.to(values.dtype), rtol=0, atol=0, equal_nan=True) for c in casts)


def _filed(model: Any, saved: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each parameter that the checkpoint has in its size, the saved keys that make it up."""
    live = dict(model.named_parameters())
    names = {key: [key] for key in live}
    if splits.is_split(model):
        names = {key: held["filed"] for key, held in splits.places(model).items() if key in live}
    return {
        key: filed
        for key, filed in names.items()
        if all(name in saved for name in filed)
        if sum(saved[n].numel() for n in filed) == math.prod(partitions.whole_shape(live[key]))
    }


def _differing(model: Any, folder: str) -> tuple[int, list[str]]:
    """How many parameters the checkpoint has, and those of which this rank has other values."""
    live, stale = dict(model.named_parameters()), []
    with unsharded():
        saved = read_weights(folder)
        filed = _filed(model, saved)
        keys = [key for key in live if key in filed]
        for key in keys:
            own = partitions.local_values(live[key]).reshape(-1)
            wanted = sys.modules["torch"].cat([saved[name].reshape(-1) for name in filed[key]])
            if partitions.is_partitioned(live[key]):
                wanted = wanted[slice(*partitions.region_of(live[key], int(os.environ["RANK"])))]
            is_readable = own.is_floating_point() and len(own) >= len(wanted)
            if is_readable and not _is_copy(own[: len(wanted)], wanted):
                stale.append(key)
    return len(keys), stale


def _is_latest(model: Any, folder: str) -> bool:
    """Whether it has the weights of the tag that ``latest`` names beside this one."""
    root = Path(folder).parent
    with contextlib.suppress(OSError, Damaged, Zero3Error):
        count, stale = _differing(model, str(root / (root / "latest").read_text().strip()))
        return bool(count and not stale)
    return False


def _check_restored(model: Any, folder: str, is_part: bool) -> None:
    try:
        count, stale = _differing(model, folder)
    except (Damaged, Zero3Error):  # As on several nodes.
        return
    cause = "load_checkpoint left them as they were, or wrote them to another place"
    fix = "load it into a new engine with the settings that saved it"
    if is_part:
        cause = "the weights lie in the optimizer's files, which load_module_only leaves unread"
        fix = "pass load_optimizer_states=False in place of load_module_only"
    elif stale and _is_latest(model, folder):
        cause, fix = OF_LATEST, "write the tag that you want into the file latest, and then load"
    message = "weights were not restored from the checkpoint"
    lost = finding("stale-values", message, keys=stale, cause=cause, fix=fix)
    report("restored", folder, count, [lost] if stale else [])


def _check_masters(engine: Any, renewed: set[int]) -> None:
    """A step updates the optimizer's copy, and then writes that over the model's weights."""
    if count_parameters(engine.module, trainable_only=True) > MOST_VALUES:
        return
    changed = {
        id(share.parameter)
        for share in shares(engine.optimizer)
        if id(share.parameter) not in renewed
        for own, master in [(share.live_values(), share.cut_from(share.master))]
        if own.is_floating_point() and own.shape == master.shape and not _is_near(own, master)
    }
    if keys := [name for name, each in engine.module.named_parameters() if id(each) in changed]:
        undone = finding(
            "stale-values",
            "weights that were set after the engine was built are undone by its next step",
            keys=keys,
            cause="each step writes the optimizer's fp32 copy over them, and that was not set",
            fix="set them before deepspeed.initialize or prepare(); or afterwards call "
            "engine.optimizer.refresh_fp32_params() on every rank",
        )
        report("changed", "the model", 0, [undone])


def _is_near(own: Any, master: Any) -> bool:
    """A script may add to a weight and subtract again, and 16 bits may be rounded at random."""
    own, master = on_cpu(own).float(), on_cpu(master).float()
    return bool(own.allclose(master, rtol=2**-6, atol=1e-6, equal_nan=True))
