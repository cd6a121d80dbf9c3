"""Where the ranks of a tiny run first called different modules, which parts their collectives."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.version import Version

from pytest_zero3.script.advice.cause import Cause
from pytest_zero3.script.advice.situation import Situation
from pytest_zero3.script.plan import Plan

#: How gloo and DeepSpeed complain of ranks that are out of step, where they do not just hang.
OUT_OF_STEP = re.compile(
    r"^(Timeout|Crash):|disagreement|[Dd]etected mismatch|tracing error|gloo|invalid tensor size"
)
#: The trait of a run in which a partitioned model generated without synced_gpus.
UNSYNCED = "generates_unsynced"
_ENDS_APART = Cause(
    "",
    "",
    "a rank whose texts had ended left generate(), while the others still needed its partitions",
    "pass synced_gpus=True to generate",
)
_LEAVES_IN_CONFIG = Version("0.18")
_MEDIA = re.compile(r"visual|vision|audio|multi_modal|mm_projector")


def log_of(plan: Plan, rank: int) -> Path:
    """It has a line for each call: the module's name, and the class that holds it as an expert."""
    return Path(plan.scratch, f"calls-{rank}.log")


def first_branch(plan: Plan, situation: Situation) -> Cause | None:
    files = [log_of(plan, rank) for rank in range(situation.size)]
    logs = [file.read_text().splitlines() for file in files if file.exists()]
    # A log that ends early is that of a rank which waits or has died, and says nothing.
    calls = next((each for each in zip(*logs, strict=False) if len(set(each)) > 1), None)
    ends_apart = UNSYNCED in situation.traits and len(set(map(tuple, logs))) > 1
    if not calls:
        return _ENDS_APART if ends_apart else None
    other = next(rank for rank, call in enumerate(calls) if call != calls[0])
    (name, block), (other_name, other_block) = calls[0].split("\t"), calls[other].split("\t")
    seen = f"rank 0 called {name} where rank {other} called {other_name}"
    if block := block or other_block:
        cause = f"each rank runs only the experts that its own tokens chose: {seen}"
        fix = _for_experts(block, situation)
    elif _MEDIA.search(seen):
        cause = f"the ranks' batches hold different kinds or numbers of images or sounds: {seen}"
        fix = "give every batch the same kinds, with a dummy one that takes no loss if need be"
    elif ends_apart:
        return _ENDS_APART
    else:
        cause = f"the model branches on its data or at random, as with layer drop: {seen}"
        fix = "have every rank take the same branch, or run both and weight the unwanted one by 0"
    return Cause("", "", cause, fix)


def _for_experts(block: str, situation: Situation) -> str:
    if situation.stage != 3:
        return "have every rank run every expert, on no tokens if none chose it"
    fix = f"call deepspeed.utils.set_z3_leaf_modules(model, ['{block}']) before an engine is built"
    if Version(situation.versions.get("deepspeed", "0")) >= _LEAVES_IN_CONFIG:
        fix += f', or add "leaf_module": {{"classes": ["{block}"]}} to zero_optimization'
    return fix
