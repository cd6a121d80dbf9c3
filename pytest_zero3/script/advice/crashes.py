"""Finds the cause of an exception. The table here is of those that placeholders give."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from pytest_zero3.script.advice import engine_causes, resume_causes, set_up_causes
from pytest_zero3.script.advice.cause import OR_A_LIBRARY, Cause

MERGE_FIX = (
    "save the adapter, then load the base model and the adapter in a process without ZeRO-3 and "
    "merge there"
)
_ALLOW_GATHERING = (
    "set stage3_gather_16bit_weights_on_model_save, or zero3_save_16bit_model in accelerate's "
    "YAML, to true"
)
LOAD_WHOLE = "before the DeepSpeed config or TrainingArguments exist, and outside zero.Init"

#: How torch and the libraries complain of a tensor that has no elements and one dimension.
_EMPTY = (
    r"tensor [ab] \(0\)|Size\(\[0\]\)|(shape|size) '?\[0\]|(of|with) size 0(?!\.\d)"
    r"|vec \(0\)|of 0 elements"
    r"|must be 2-D|must be a matrix, got 1-D|input\.numel\(\) == 0|\(\d+x0 |and 1x0\)|and 0x1\)"
    r"|weight should have at least|expected to be in range of \[-1, 0\]|fewer than 2 dimensions"
    r"|at least 2 dimensions|tensor of dimension 1"
)
#: With the errors that point to one only in code that reads a weight's shape.
_PLACEHOLDER = rf"{_EMPTY}|tuple index out of range|expected 2, got 1"


#: The traits of a script that calls ``from_pretrained`` inside a ``zero.Init`` of which
#: transformers was not told, and of one where Lightning had entered it.
BARE_INIT, LIGHTNING_INIT = "bare_init", "lightning_init"
#: That of a run whose config does not let a save gather the weights.
NO_GATHERING = "no_gathering"
#: That of one that raised in a partitioned model which has no engine. The second is added where
#: transformers partitioned it although accelerate was told not to.
WITHOUT_ENGINE, FLAG_IGNORED = "without_engine", "flag_ignored"
_UNTOLD = Cause(
    _PLACEHOLDER,
    " from_pretrained ",
    "from_pretrained runs inside the script's own zero.Init, of which transformers knows nothing, "
    "so it takes placeholders for weights",
    "remove zero.Init; first create TrainingArguments with the config, or keep a "
    "transformers.integrations.HfDeepSpeedConfig(config), and from_pretrained partitions by itself",
    trait=BARE_INIT,
)
_UNTOLD_BY_LIGHTNING = _UNTOLD._replace(
    cause="Lightning runs configure_model and init_module inside zero.Init, of which transformers "
    "knows nothing, so from_pretrained takes placeholders for weights",
    fix="load the model outside them, as in __init__; or, to load it partitioned, first keep a "
    "transformers.integrations.HfDeepSpeedConfig(strategy.config)",
)
_WITHOUT_ENGINE = Cause(
    _PLACEHOLDER,
    r"(?s)/torch/nn/modules/(sparse|linear|conv|normalization)\.py forward [^\n]*"
    r"(\n\S+/(torch/nn/functional|torch/overrides|deepspeed/runtime/zero/linear)[^\n]*)*\Z",
    "this layer was partitioned when it was built, and belongs to no engine that would gather "
    "it, as with a teacher, reference or reward model, or a call before training has begun",
    f"give that model an engine of its own with deepspeed.initialize, or load it {LOAD_WHOLE}; "
    "with accelerate, that is before the Accelerator is created",
)
_SEEN_WITHOUT_ENGINE = _WITHOUT_ENGINE._replace(
    error=rf"{_PLACEHOLDER}|(?<![\w.])0(?![\w.])", place="", trait=WITHOUT_ENGINE
)
READ_EMPTY = Cause(
    _EMPTY,
    r"\A(?![\s\S]* backward )",
    "a parameter is read while ZeRO-3 has it partitioned, so it is an empty placeholder",
    "read it inside deepspeed.zero.GatheredParameters(parameter) on every rank, with "
    "modifier_rank=0 if it is changed",
)
#: The first that fits is taken.
_CAUSES = [
    _UNTOLD,
    Cause(
        r"'ds_shape': (torch\.Size\(\[0\]\)|\(0,\))",
        "",
        "this parameter is a copy of a placeholder, as deepcopy makes of a model that zero.Init "
        "has partitioned",
        f"load the model a second time in place of a copy; {OR_A_LIBRARY}",
    ),
    Cause(
        r"'ds_shape': (torch\.Size)?\(\[?(\d+, )*0\b",
        "",
        "this parameter was built with a size of 0, taken from a placeholder's shape, as an output "
        "layer is by some releases of resize_token_embeddings",
        f"take that size from parameter.ds_shape, or load the model {LOAD_WHOLE}",
    ),
    *set_up_causes.CAUSES,
    *engine_causes.CAUSES,
    *resume_causes.CAUSES,
    Cause(
        r"^(KeyError|IndexError|StopIteration)",
        r"trainer\.py save_model [^\n]*state_dict=\{\}",
        "the config forbids gathering, so Trainer saves an empty state dict, and the model's saver "
        "looks for a weight in it",
        _ALLOW_GATHERING,
    ),
    Cause(
        r"^FileNotFoundError: .*/(model\.safetensors|pytorch_model\.bin)",
        r"trainer_callback\.py on_save ",
        "the config forbids gathering, so Trainer's checkpoint has rank files alone, and this "
        "callback reads the model's file",
        _ALLOW_GATHERING,
        trait=NO_GATHERING,
    ),
    Cause(
        r"(copying a param with|Trying to set a tensor of) shape torch\.Size\(\[0\]\)",
        "",
        "what is being loaded holds placeholders; it was saved or copied without gathering",
        "mend the save that wrote it, or the code that took it from a partitioned model",
    ),
    Cause(
        r"shape in current model is torch\.Size\(\[0\]\)",
        r"peft|adapter",
        "the adapter's weights are copied into parameters that ZeRO-3 has already partitioned",
        "load the adapter before deepspeed.initialize, prepare() or train(), into a model that no "
        "engine has had",
    ),
    Cause(
        r"shape in current model is torch\.Size\(\[0\]\)",
        "",
        "the weights are copied into parameters that ZeRO-3 has already partitioned",
        "load them inside deepspeed.zero.GatheredParameters(list(model.parameters()), "
        "modifier_rank=0) on every rank, or into a new model that ZeRO-3 has not partitioned",
    ),
    Cause(
        _PLACEHOLDER,
        r"peft/\S+ (merge|unmerge|merge_and_unload|merge_adapter|add_weighted_adapter) ",
        "peft merges the adapter into the base weights, which ZeRO-3 has partitioned",
        MERGE_FIX,
    ),
    Cause(
        r"not compatible with .*(device_map|low_cpu_mem_usage)",
        "",
        "ZeRO-3 places the weights itself, and transformers refuses to place them too",
        "remove device_map and low_cpu_mem_usage from from_pretrained",
    ),
    Cause(
        r"Cannot get 16bit model weights",
        "",
        "accelerate gathers a state dict only if the config allows it",
        _ALLOW_GATHERING,
    ),
    Cause(
        r"DeepSpeed backend not set|Default process group has not been initialized",
        r"state_dict|save_|GatheredParameters|__enter__",
        "gathering needs the process group, which has been destroyed or was never started",
        "save before accelerator.end_training() or destroy_process_group()",
    ),
    Cause(
        r"'NoneType' object (has no attribute '(items|keys|values)'|is not (iter|subscr))",
        r"(?s)(state_dict|\bsd\b|weights)[^\n]*\Z",
        "a gathered state dict is None on every rank but 0",
        "gather on every rank, and use the result on rank 0 only",
    ),
    Cause(
        r"CheckpointError: .*(different metadata|Size\(\[0\]\))",
        "",
        "non-reentrant gradient checkpointing recomputes with placeholders",
        "pass gradient_checkpointing_kwargs={'use_reentrant': True}",
    ),
    Cause(
        _PLACEHOLDER,
        r" (_?init(ialize)?_weights|reset_parameters|post_init) |/nn/init\.py",
        "an initialiser reads or writes a weight that zero.Init has already partitioned",
        f"build or load that model {LOAD_WHOLE}; or initialise inside "
        "deepspeed.zero.GatheredParameters(weight, modifier_rank=0)",
    ),
    Cause(
        _PLACEHOLDER,
        r"peft/\S+ (inject_adapter|add_adapter|update_layer|_find_and_replace) ",
        "peft reads a base weight to create the adapter, and ZeRO-3 has already partitioned it",
        f"load the base and add the adapter {LOAD_WHOLE}",
    ),
    Cause(
        _PLACEHOLDER,
        r" from_pretrained ",
        "the loader reads a weight that zero.Init has already partitioned",
        f"load that model {LOAD_WHOLE}",
    ),
    _SEEN_WITHOUT_ENGINE._replace(
        cause="this layer belongs to no engine, and was partitioned on loading although "
        "zero3_init_flag is off; accelerate from 1.0.1 on ignores that, and also "
        "zero3_init_context_manager",
        fix="load that model before the Accelerator is created, or first call "
        "transformers.integrations.unset_hf_deepspeed_config()",
        trait=FLAG_IGNORED,
    ),
    _SEEN_WITHOUT_ENGINE,
    _WITHOUT_ENGINE,
    Cause(
        r"^IndexError: (tuple index|Dimension) out of range",
        r"(weight|param\w*)\.(shape\[|size\()[1-9][^\n]*\Z",
        "this line asks for a parameter's second side, and ZeRO-3's placeholder has only one",
        f"take it from parameter.ds_shape; {OR_A_LIBRARY}",
    ),
    Cause(
        r"shape '\[-1, 0\]' is invalid",
        "",
        "a size was taken from a placeholder's shape and kept, as config.vocab_size is by some "
        "releases of resize_token_embeddings",
        "set that size yourself afterwards, or take it from parameter.ds_shape",
    ),
    Cause(
        _EMPTY,
        r"(?s)/deepspeed/runtime/engine\.py forward ",
        "a parameter is used outside the forward of the module that owns it, where it is an empty "
        "placeholder",
        "call that module instead of reading its weight, or register the parameter with "
        "deepspeed.zero.register_external_parameter(module_that_uses_it, parameter)",
    ),
    READ_EMPTY,
]


def untold(traits: Collection[str]) -> Cause:
    return _UNTOLD_BY_LIGHTNING if LIGHTNING_INIT in traits else _UNTOLD


def traceback_text(stack: Sequence[Sequence[Any]]) -> str:
    frames = (frame for frame in stack if "/pytest_zero3/" not in frame[0])
    return "\n".join(f"{file} {function} {source}" for file, _, function, source in frames)


def cause_of(
    error: str, stack: Sequence[Sequence[Any]], traits: Collection[str] = (), stage: int = 3
) -> Cause | None:
    """``error`` is ``Type: message``."""
    text = traceback_text(stack)
    possible = (
        c for c in _CAUSES if (stage == 3 or not c.needs_stage_3) and c.trait in (None, *traits)
    )
    fitting = (
        c for c in possible if re.search(c.error, error, re.DOTALL) and re.search(c.place, text)
    )
    found = next(fitting, None)
    return untold(traits) if found is _UNTOLD else found
