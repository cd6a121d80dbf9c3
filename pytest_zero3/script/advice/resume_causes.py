"""The exceptions of a checkpoint that does not fit the run that resumes from it."""

from __future__ import annotations

from pytest_zero3.script.advice.cause import Cause

_LOADING = r"/runtime/engine\.py load_checkpoint "
_WEIGHTS_ALONE = "or start anew from its weights, which zero3 rescue writes out"
_OWN_STATE = Cause(
    r"^KeyError: \d+$",
    r"/runtime/zero/stage\w+\.py \w+ [^\n]*state_dict_list\[[^\n]*\Z",
    "under ZeRO, optimizer.state_dict() is one rank's partition in DeepSpeed's own form, which "
    "load_state_dict does not take back",
    "on every rank, use engine.save_checkpoint and load_checkpoint, or accelerator.save_state and "
    "load_state",
    needs_stage_3=False,
)

CAUSES = [
    Cause(
        r"Required universal_checkpoint_info state is missing",
        "",
        "ds_to_universal wants a record that only Megatron-DeepSpeed puts into a checkpoint",
        "give ds_to_universal --inject_missing_state, which it has from deepspeed 0.14.5 on",
        needs_stage_3=False,
    ),
    Cause(
        r"Can't find a valid checkpoint at",
        r" _load_best_model ",
        "load_best_model_at_end has DeepSpeed load the rank files in global_step*, and the best "
        "checkpoint has none, as save_only_model writes none",
        "leave out save_only_model or load_best_model_at_end",
        needs_stage_3=False,
    ),
    Cause(
        r"Can't find a valid checkpoint at",
        r"deepspeed_load_checkpoint ",
        "DeepSpeed resumes from the rank files in global_step*, and this folder has none: it was "
        "saved with save_only_model, by save_model or without DeepSpeed, or is global_step* itself",
        "resume from a checkpoint-N that was saved without save_only_model; or pass this folder "
        "to from_pretrained, and do not resume",
        needs_stage_3=False,
    ),
    Cause(
        r"^AssertionError",
        r"state_dict_factory\.py check_ckpt_list [^\n]*\Z",
        "the checkpoint has no model files under the names that this stage reads, as when one run "
        "is at stage 3 and the other is not",
        f"resume at the stage that saved it; {_WEIGHTS_ALONE}",
        needs_stage_3=False,
    ),
    Cause(
        r"used a DP world size of",
        "",
        "rank files hold one partition for each rank of the run that saved them",
        f"resume on that many ranks; {_WEIGHTS_ALONE}",
        needs_stage_3=False,
    ),
    Cause(
        r"Missing key\(s\) in state_dict",
        _LOADING,
        "the checkpoint lacks parameters of this model, as the frozen ones where it was saved "
        "with exclude_frozen_parameters",
        "if only frozen ones are missing, load the base model first and pass "
        "load_module_strict=False",
        needs_stage_3=False,
    ),
    Cause(
        r"^KeyError|different number of parameter groups|parameter group that doesn't match",
        rf"(?s){_LOADING}.*(load_module_state_dict|optimizer\.py load_state_dict) ",
        "this run freezes or groups its parameters otherwise than the run that saved the "
        "checkpoint",
        f"freeze and group them alike; {_WEIGHTS_ALONE}",
        needs_stage_3=False,
    ),
    _OWN_STATE,
    _OWN_STATE._replace(
        error=r"^KeyError: 'param_groups'", place=r"/optim/optimizer\.py load_state_dict [^\n]*\Z"
    ),
    Cause(
        r"Weights only load failed",
        r" (load_checkpoint|_load_rng_state|_load_optimizer_and_scheduler) ",
        "since torch 2.6, torch.load refuses classes that this release of the library puts in its "
        "checkpoints",
        "upgrade the library that calls torch.load; or, for a checkpoint that you trust, set "
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1",
        needs_stage_3=False,
    ),
]
