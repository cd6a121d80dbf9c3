"""Fits Trainer's arguments, and those of a model, to this world and to a short run.

`twins` and `stand_ins` replace the models themselves.
"""

from __future__ import annotations

import math
import os
import re
import sys
from importlib.util import find_spec
from typing import Any

from pytest_zero3 import libraries, patching
from pytest_zero3.frames import is_users
from pytest_zero3.frameworks import engines
from pytest_zero3.script.advice.overridden import ASKED, OWN_OPTIMIZER
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import (
    batches,
    configs,
    data,
    endings,
    liger,
    midway,
    mixing,
    real_sizes,
)
from pytest_zero3.script.rank.journal import callers, change, lower, mark, note
from pytest_zero3.script.rank.torch import NO_CPU_QUANTIZING

#: A twin keeps the vocabulary, so its logits take as much memory per token as the real model's.
MAX_TOKENS = 128
#: A stand-in's do not, and some bugs need long sequences, or ones of unlike lengths.
STAND_IN_TOKENS = 2048

_LENGTHS = ("max_length", "max_seq_length")
_GENERATED = ("max_completion_length", "response_length")
_BATCH = ("per_device_train_batch_size", "per_device_eval_batch_size")
_EVALUATION = ("eval_strategy", "evaluation_strategy")
_WORKERS = {"dataloader_num_workers": 1, "dataset_num_proc": 1}
_PER_TOKEN = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}
_IGNORED = -100
_GPU_ARGUMENTS = (
    "tf32",
    "ddp_backend",
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
)
_GPU_OPTIMIZER = re.compile(r"paged|bnb|apex|\dbit|npu|xla")


def install(plan: Plan, device: str) -> None:
    @patching.wrap("training-arguments")
    def fit_arguments(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if plan.tiny:
            batches.remember(vars(self))
            _make_small_and_private(vars(self), _most_tokens(plan))
            data.note_trainer(type(self))
            midway.learn(vars(self), plan.steps)
        if plan.steps:
            _limit_steps(vars(self), plan.steps)
        if device == "cpu":
            _drop_gpu_arguments(self)
            liger.turn_off(vars(self))
        if isinstance(self.deepspeed, dict):
            configs.adopt(plan, self.deepspeed)
        # transformers 4.42 refuses a warm-up of one step here, and DeepSpeed one of none later.
        if is_one_step := bool(plan.steps and self.warmup_steps == 1):
            self.warmup_steps = 0
        wrapped(*args, **kwargs)
        if is_one_step:
            self.warmup_steps = 1

    engines.on_built(_tell_wishes)

    @patching.wrap("trainer-batch-size")
    @patching.wrap("old-trainer-batch-size")
    def fit_batch(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if plan.tiny:
            batches.follow(plan, self.config, vars(args[0] if args else kwargs["args"]))
        elif isinstance(self.config.get("train_batch_size"), int):
            self.config["train_batch_size"] = "auto"
            note("train_batch_size follows from the world size")
        return wrapped(*args, **kwargs)

    patching.edit("old-pytest-for-examples")(_add_import_path)
    patching.wrap("any-example-version")(_accept_version)
    patching.wrap("any-diffusers-version")(_accept_version)
    if device == "cpu":
        patching.wrap("model-arguments")(_model_arguments)
        patching.wrap("allow-trainer-fp16")(lambda *_: "GPU")
        patching.wrap("allow-cpu-quantizing")(lambda *_: True)
    if plan.tiny:
        midway.install(plan)
        mixing.install()
        endings.install()
        patching.wrap("short-sequences")(
            lambda wrapped, _, args, kwargs: _cut(wrapped(*args, **kwargs), _most_tokens(plan))
        )
        patching.wrap("small-rollouts")(_small_rollouts)
        patching.wrap("few-shared-layers")(_few_shared_layers)


def _tell_wishes(_: Any) -> None:
    """What the Trainer that builds this engine was asked for, which the config may replace."""
    owners = (frame.f_locals.get("self") for name, frame in callers() if name == "transformers")
    trainer: Any = next((each for each in owners if hasattr(each, "create_optimizer")), None)
    if trainer is None:
        return
    given = {name: getattr(value, "value", value) for name, value in vars(trainer.args).items()}
    own = [
        f"{name}={given[name]}"
        for name in ("optim", "optimizer")  # The latter is ms-swift's.
        if isinstance(given.get(name), str) and not re.search("adamw|default", given[name])
    ]
    code = getattr(trainer.create_optimizer, "__code__", None)
    own += ["the script's create_optimizer"] if code and is_users(code.co_filename) else []
    words = [f"{ASKED}{given['lr_scheduler_type']}", *(OWN_OPTIMIZER + each for each in own)]
    mark(*words)


def _most_tokens(plan: Plan) -> int:
    return STAND_IN_TOKENS if plan.models and not real_sizes.has_real_config() else MAX_TOKENS


def _small_rollouts(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
    for name, most in {"mini_batch_size": 2, configs.ACCUMULATION: 2, "ppo_epochs": 1}.items():
        lower(vars(self), name, most)
    change(vars(self), "batch_size", 2 * self.mini_batch_size * self.gradient_accumulation_steps)
    wrapped(*args, **kwargs)


def _few_shared_layers(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    lower(kwargs, "num_shared_layers", 1)
    return wrapped(*args, **kwargs)


def _add_import_path(module: Any, _: list[str]) -> None:
    vars(module).setdefault("import_path", None)


def _accept_version(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    try:
        wrapped(*args, **kwargs)
    except ImportError:
        note(f"the script's demand for a later {wrapped.__module__.split('.')[0]} is passed over")


def _limit_steps(settings: dict[str, Any], steps: int) -> None:
    """End after a few steps, with the save that a long run would have made."""
    if not 0 < settings["max_steps"] <= steps:
        change(settings, "max_steps", steps)
    if "total_episodes" in settings:  # PPO and its kin count these, and not steps.
        sizes = (settings[name] for name in (_BATCH[0], configs.ACCUMULATION, "num_mini_batches"))
        episodes = steps * int(os.environ["WORLD_SIZE"]) * math.prod(sizes)
        change(settings, "total_episodes", min(settings["total_episodes"] or episodes, episodes))
    # The first steps of a long warm-up would not move 16-bit weights, and a stale save would pass.
    if (settings.get("warmup_steps") or 0) >= steps:
        change(settings, "warmup_steps", 1)
    if settings["save_steps"] > settings["max_steps"]:
        change(settings, "save_steps", settings["max_steps"])
        if "steps" in map(settings.get, _EVALUATION):  # A save must fall on an evaluation.
            change(settings, "eval_steps", settings["max_steps"])
    # What a long run does now and then happens once, and before the save.
    lower(settings, "logging_steps", steps)
    if "steps" in map(settings.get, _EVALUATION):
        lower(settings, "eval_steps", steps)
    if settings.get("sync_ref_model"):
        lower(settings, "ref_model_sync_steps", steps)


def _make_small_and_private(settings: dict[str, Any], tokens: int) -> None:
    for name in _LENGTHS:  # Stand-in rows would not fill a long pack.
        lower(settings, name, MAX_TOKENS if settings.get("packing") else tokens)
    for name in _GENERATED:  # Where both have a limit, the whole must leave room for a prompt.
        lower(settings, name, MAX_TOKENS // 2 if settings.get("max_length") else MAX_TOKENS)
    lower(settings, "max_prompt_length", MAX_TOKENS // 2)
    # In GRPO and its kin, the batch must divide by the number of generations.
    if "num_generations" not in settings:
        for name in _BATCH:  # KTO estimates its KL term from the other rows of a batch.
            lower(settings, name, 2 if "desirable_weight" in settings else 1)
        lower(settings, configs.ACCUMULATION, configs.MOST_ACCUMULATION)
    # RLOO compares that many completions of a prompt, and PPO whitens no fewer than 8 rewards.
    least = max(settings.get("rloo_k", 1), 8 if settings.get("whiten_rewards") else 1)
    if least > 1:
        change(settings, _BATCH[0], least)
    for name in settings.keys() & _WORKERS:
        lower(settings, name, _WORKERS[name])
    if settings["push_to_hub"]:
        change(settings, "push_to_hub", False)
    is_local = settings["report_to"] in ("tensorboard", ["tensorboard"]) and find_spec(
        "tensorboard"
    )
    if not (is_local or settings["report_to"] in ("none", ["none"], [])):
        change(settings, "report_to", "none")


def _drop_gpu_arguments(arguments: Any) -> None:
    if _GPU_OPTIMIZER.search(name := str(getattr(arguments.optim, "value", arguments.optim))):
        arguments.optim = "adamw_torch"
        note(f"adamw_torch in place of {name}")
    for name in _GPU_ARGUMENTS:
        if value := getattr(arguments, name, None):
            setattr(arguments, name, False if value is True else None)
            note(f"{name}={value!r} is dropped")


def _model_arguments(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    text = "the model's default attention in place of flash attention"
    if "flash" in str(kwargs.get("attn_implementation")):
        del kwargs["attn_implementation"]
        note(text)
    if kwargs.pop("use_flash_attention_2", False):
        note(text)
    for config in (*args[:1], kwargs.get("config")):
        if "flash" in str(getattr(config, "_attn_implementation", None)):
            config._attn_implementation = None
            note(text)
    # Not dropped: transformers refuses any device_map under ZeRO-3, as it did for the reporter.
    if kwargs.get("device_map") not in (None, "cpu"):
        note(f"device_map='cpu' in place of {kwargs['device_map']!r}")
        # As a name, it would mean weights that are offloaded and not quantized.
        is_old = libraries.satisfied(NO_CPU_QUANTIZING)
        kwargs["device_map"] = {"": sys.modules["torch"].device("cpu")} if is_old else "cpu"
    return wrapped(*args, **kwargs)


def _cut(inputs: Any, tokens: int) -> Any:
    # With anything else in the batch, such as pixels, there is no telling what may be cut.
    if hasattr(inputs, "keys") and _PER_TOKEN.issuperset(inputs.keys()):
        # A long prompt takes no loss, so the cut must leave some of the answer.
        labels, start = inputs.get("labels"), 0
        if (
            getattr(labels, "ndim", 0) == 2
            and labels.shape == inputs.get("input_ids", labels).shape
        ):
            first = int((labels != _IGNORED).any(0).int().argmax())
            start = first - tokens // 2 if first >= tokens - 1 else 0
        for name, value in list(inputs.items()):
            if getattr(value, "ndim", 0) == 2 and value.shape[1] > tokens:
                inputs[name] = value[:, start : start + tokens].contiguous()
                note(f"sequences are cut to {tokens} tokens")
    return inputs
