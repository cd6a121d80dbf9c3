"""Gives a script the run's DeepSpeed config and stage, and fits its own config to the world.

Frameworks read the stage early, to decide whether models are built partitioned, so it is changed
where each of them takes the config in, and last in DeepSpeed itself.
"""

from __future__ import annotations

import copy
import inspect
import os
from typing import Any

from pytest_zero3.adapt.journal import TRAINING_ARGUMENTS, called_by_script, note, patch, take_first
from pytest_zero3.adapt.plan import Plan
from pytest_zero3.frameworks.config import read_config
from pytest_zero3.frameworks.shims import LIGHTNING_STRATEGIES

Config = dict[str, Any]

_MICRO, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_THRESHOLDS = ("stage3_param_persistence_threshold", "param_persistence_threshold")
_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size")
_FORCE_CPU_ADAM = "zero_force_ds_cpu_optimizer"
_TINY_BUCKET = 1_000_000


def install(plan: Plan, device: str) -> None:
    _for_accelerate(plan)
    _for_lightning(plan)
    _for_deepspeed(plan, device)


def _zero(config: Config) -> Config:
    if not isinstance(config.get("zero_optimization"), dict):
        config["zero_optimization"] = {}
    zero: Config = config["zero_optimization"]
    return zero


def _restage(plan: Plan, config: Config) -> None:
    if plan.stage is not None and (stage := _zero(config).get("stage", 0)) != plan.stage:
        _zero(config)["stage"] = plan.stage
        # accelerate would insist on filling these in, which it cannot for every model.
        for key, value in list(_zero(config).items()) if plan.stage < 3 else ():
            if key.startswith("stage3_") and value == "auto" and "gather" not in key:
                del _zero(config)[key]
                note('"auto" values for stage 3 are dropped')
        note(f"ZeRO stage {plan.stage} in place of the config's {stage}")


def _adopt(plan: Plan, given: Any) -> Any:
    """The config that a script means by ``given``: its own where that exists, else the run's."""
    is_path = isinstance(given, str | os.PathLike) and str(given).endswith((".json", ".jsonc"))
    if plan.config and plan.config_name:
        if is_path and not os.path.exists(given):
            note(f"{plan.config_name} stands in for {given}, which does not exist")
            return copy.deepcopy(plan.config)
        if not is_path or not (
            str(given).startswith(plan.scratch) or os.path.samefile(given, plan.config_name)
        ):
            note(f"the script passes a config of its own, which goes before {plan.config_name}")
    if is_path or (isinstance(given, str | os.PathLike) and os.path.isfile(given)):
        return read_config(given)
    return given


def _without_auto(config: Config) -> Config:
    """Only accelerate and transformers know what "auto" stands for."""
    if "auto" in config.values():
        note('"auto" values are left to DeepSpeed\'s defaults, as no Trainer fills them in')
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }


def _fit_batch(config: Config) -> None:
    """The total batch size was worked out for the reporter's number of GPUs."""
    size, total = int(os.environ["WORLD_SIZE"]), config.get("train_batch_size")
    micro, accumulation = config.get(_MICRO), config.get(_ACCUMULATION)
    if not all(isinstance(each, int | None) for each in (total, micro, accumulation)):
        return
    if not total:
        config[_MICRO] = micro or 1
        return
    least = (micro or 1) * (accumulation or 1) * size
    if total % least or (micro and accumulation and total != least):
        config["train_batch_size"] = least
        note(f"train_batch_size {least} in place of {total}, for a world of {size}")


def _fit_tiny(zero: Config) -> None:
    if zero.get("stage") == 3:
        zero.pop(_THRESHOLDS[1], None)
        if zero.get(_THRESHOLDS[0]) != 0:
            zero[_THRESHOLDS[0]] = 0
            note(f"{_THRESHOLDS[0]} 0, so that small tensors are partitioned like large ones")
    for key in _BUCKETS:
        if not isinstance(size := zero.get(key), int | float) or size > _TINY_BUCKET:
            zero[key] = _TINY_BUCKET
            note(f"communication buckets of at most {_TINY_BUCKET:,} elements, to spare memory")


def _fit_cpu(config: Config) -> None:
    offloaded = (_zero(config).get("offload_optimizer") or {}).get("device", "none") != "none"
    if (offloaded or _zero(config).get("cpu_offload")) and config.get(_FORCE_CPU_ADAM, True):
        config[_FORCE_CPU_ADAM] = False
        note(f"{_FORCE_CPU_ADAM} false, as that optimizer needs a compiler")
    for part in ("offload_optimizer", "offload_param"):
        if isinstance(offload := _zero(config).get(part), dict) and offload.get("pin_memory"):
            offload["pin_memory"] = False
            note("offloaded tensors are not pinned")


def _for_accelerate(plan: Plan) -> None:
    @patch("accelerate.utils.deepspeed", "HfDeepSpeedConfig.__init__")
    def takes_config(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        given, _ = take_first(args, kwargs, "config_file_or_dict")
        wrapped(given if isinstance(given, dict) else _adopt(plan, given))

    # Further in, a script's dict cannot be told from one that accelerate made of its settings.
    def takes_dict(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        for name in ("deepspeed", "hf_ds_config"):
            if isinstance(given := getattr(self, name, None), dict):
                _adopt(plan, given)
        wrapped(*args, **kwargs)

    patch("accelerate.utils.dataclasses", "DeepSpeedPlugin.__post_init__")(takes_dict)
    patch(*TRAINING_ARGUMENTS)(takes_dict)

    @patch("accelerate.utils.deepspeed", "HfDeepSpeedConfig.set_stage_and_offload")
    def reads_stage(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        _restage(plan, self.config)
        return wrapped(*args, **kwargs)

    @patch("transformers.integrations.deepspeed", "HfTrainerDeepSpeedConfig.trainer_config_process")
    def checks_batch(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if plan.tiny:  # `steps` has lowered the Trainer's own
            self.config |= dict.fromkeys([_MICRO, _ACCUMULATION, "train_batch_size"], "auto")
        elif isinstance(self.config.get("train_batch_size"), int):
            self.config["train_batch_size"] = "auto"
            note("train_batch_size follows from the world size")
        return wrapped(*args, **kwargs)


def _for_lightning(plan: Plan) -> None:
    def takes_config(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if kwargs.get("config") is not None:
            kwargs["config"] = _adopt(plan, kwargs["config"])
        elif plan.config and plan.config_name:
            note(f"{plan.config_name} in place of the config that Lightning would make")
            kwargs["config"] = _without_auto(plan.config)
            if kwargs["config"].pop(_ACCUMULATION, None):
                note(f"{_ACCUMULATION} is dropped, as Lightning refuses it in a config")
        wrapped(*args, **kwargs)
        _restage(plan, self.config)

    for module in LIGHTNING_STRATEGIES:
        patch(module, "DeepSpeedStrategy.__init__")(takes_config)


def _for_deepspeed(plan: Plan, device: str) -> None:
    @patch("deepspeed", "initialize")
    def initialize(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        passed = call.get("config") or call.get("config_params")
        config = passed or getattr(call.get("args"), "deepspeed_config", None)
        if config is None:
            config = plan.config
        elif called_by_script():
            config = _adopt(plan, config)
        if not isinstance(config, dict):
            return wrapped(*args, **kwargs)
        call["config"] = config = _without_auto(config)
        if call.get("args") is not None and not passed:
            call["args"] = copy.copy(call["args"])
            call["args"].deepspeed_config = None
        # An engine that does not train, such as a reference model's, keeps the stage it was given.
        trains = any(call.get(name) is not None for name in ("optimizer", "model_parameters"))
        if trains or "optimizer" in config:
            _restage(plan, config)
        _fit_batch(config)
        if plan.tiny:
            _fit_tiny(_zero(config))
        if device == "cpu":
            _fit_cpu(config)
        return wrapped(**call)

    @patch("deepspeed.runtime.zero.partition_parameters", "Init.__init__")
    def zero_init(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        if called_by_script():
            if plan.stage not in (None, 3) and kwargs.get("enabled", True):
                kwargs |= {"enabled": False, "module": None} if not args else {"enabled": False}
                note(f"zero.Init is off, as it belongs to stage 3 and this is stage {plan.stage}")
            for name in {"config", "config_dict_or_path"} & kwargs.keys():
                if isinstance(config := kwargs[name] and _adopt(plan, kwargs[name]), dict):
                    kwargs[name] = _without_auto(config)
        for name in {"config", "config_dict_or_path"} & kwargs.keys():
            if isinstance(kwargs[name], dict) and "auto" not in kwargs[name].values():
                _fit_batch(kwargs[name])
        wrapped(*args, **kwargs)
