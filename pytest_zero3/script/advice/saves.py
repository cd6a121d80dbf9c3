"""The fix for a broken save, in the terms of the framework that the script uses."""

from __future__ import annotations

import re
from dataclasses import replace

from pytest_zero3.script.advice.crashes import LOAD_WHOLE
from pytest_zero3.script.advice.situation import Situation, source_before
from pytest_zero3.script.moments import LiveModel
from pytest_zero3.script.save_log import Write
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.recovery import SURVIVE

_NOT_GATHERED = ("nothing-saved", "no-tensors", "empty-tensors", "partial-tensors")
_OF_PARTS = ("missing-keys", "partial-tensors", "wrong-shape")
_ONE_PART = "a rank's state dict has only its own part, and this save did not gather the others'"
_SAVERS = {"save_model", "save_16bit_model", "save_state"}
#: The savers that gather, or that write each rank's partitions.
GATHERING = frozenset({*_SAVERS, "save_checkpoint"})
_ONE_WRITER = "write the file on rank 0 only, as the other ranks have no gathered weights"
NOT_THE_SCRIPT = "the script and the config already do what this save needs; a library is at fault"
OUT_OF_STEP = (
    "the live model contradicts its own config, as where a resize did not reach the partitions"
)
#: The trait of a script that has put a function of its own in place of a model's ``state_dict``.
OWN_STATE_DICT = "own_state_dict"


def of_split(found: Finding, model: LiveModel) -> Finding:
    """Explain a finding about just those weights of which other ranks hold parts."""
    is_of_parts = found.keys and set(found.keys) <= set(model.elsewhere)
    if model.view != "whole" or not is_of_parts or found.code not in _OF_PARTS:
        return found
    fix = "call engine.save_checkpoint(folder) on every rank, which writes the parts of all"
    if model.scheme == "tensor parallelism":
        fix = (
            "call engine._consolidated_16bit_state_dict() on every rank, as Trainer's save_model "
            "does, and on rank 0 save what it returns"
        )
    return replace(found, cause=f"under {model.scheme} {_ONE_PART}", fix=fix)


def fitted(
    found: Finding, write: Write | None, situation: Situation, *, rank_0_is_whole: bool = False
) -> Finding:
    """Replace a finding's general fix. Where the weights survive, that is still said."""
    if not (write and situation.engines and write.source == "live") or _ONE_PART in found.cause:
        return found
    is_own_config = situation.stage == 3 and "save_pretrained" in write.callers
    if found.code == "config-mismatch" and is_own_config:
        return replace(found, cause=OUT_OF_STEP, fix=f"load and resize the model {LOAD_WHOLE}")
    if found.code in ("missing-keys", "no-tensors") and OWN_STATE_DICT in situation.traits:
        return replace(
            found,
            cause="the script has replaced model.state_dict, which every saver calls; a resume "
            "then fails on the missing keys, and peft may filter the keys a second time",
            fix="remove that replacement, as peft's save_pretrained picks the adapter's keys",
        )
    fix = None
    if rank_0_is_whole and write.rank:
        fix = _ONE_WRITER
    elif found.code == "missing-keys" and _is_by_library(write):
        fix = NOT_THE_SCRIPT
    elif found.code == "missing-keys" and situation.stage == 3:
        fix = _saver(write, situation)
    elif found.code in _NOT_GATHERED and situation.stage == 3:
        fix = _gather(write, situation)
    _, joint, survivors = found.fix.partition(SURVIVE)
    return replace(found, fix=fix + joint + survivors) if fix else found


def _is_by_library(write: Write) -> bool:
    """Not by an override or a hook of the script's, unless that passes on what it was given."""
    passes_on = re.search(r"super\(|state_dict\b(?!\()", source_before(write.line, 1))
    return bool(_SAVERS.intersection(write.callers[: None if passes_on else write.depth]))


def _gather(write: Write, situation: Situation) -> str:
    source = source_before(write.line)
    if _is_by_library(write) or "get_state_dict(" in source:
        if not situation.gathers:
            return situation.set_flag
        if not _is_by_library(write) and write.rank:
            return _ONE_WRITER
        return NOT_THE_SCRIPT
    if write.origin:
        if situation.gathers:
            return f"{NOT_THE_SCRIPT}, as it saves without gathering"
        return f"{situation.set_flag}; if the library still saves without gathering, upgrade it"
    if "GatheredParameters(" in source:
        return (
            "give GatheredParameters every parameter that is saved, and call state_dict() and "
            "write the file inside that block; the tensors are empty again after it"
        )
    return _saver(write, situation)


def _saver(write: Write, situation: Situation) -> str:
    """The way to save that this framework has."""
    framework = situation.framework
    if framework == "lightning":
        return (
            "call trainer.save_checkpoint(path) or fabric.save(path, state) on every rank, and "
            "convert that folder with convert_zero_checkpoint_to_fp32_state_dict"
        )
    is_pretrained = "save_pretrained" in write.callers
    if framework == "deepspeed" and is_pretrained:
        return (
            "enter deepspeed.zero.GatheredParameters(list(model.parameters())) on every rank, "
            "and inside it call save_pretrained on rank 0"
        )
    if framework == "transformers" and "save_model" in write.callers:
        call = "have your _save write the state_dict that Trainer gives it, which is gathered"
    elif framework == "transformers":
        call = "call trainer.save_model(folder) on every rank, in place of this save"
    elif framework == "deepspeed":
        call = "call engine.save_16bit_model(folder) on every rank, in place of this save"
    else:
        use = (
            "pass it to save_pretrained as state_dict" if is_pretrained else "save what it returns"
        )
        call = f"call accelerator.get_state_dict(model) on every rank, and on rank 0 {use}"
    return call if situation.gathers else f"{situation.set_flag}, and {call}"
