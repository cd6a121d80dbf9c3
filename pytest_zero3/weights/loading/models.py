"""transformers' model for a ``config.json``, with no values in it."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.weights.loading.isolation import Unchecked, building, harmless, quietly


def require(library: str) -> None:
    if libraries.version(library) is None:
        raise Unchecked(f"{library} is not installed")


def named_class(config: Mapping[str, Any]) -> str | None:
    """The class that the config says it was saved from."""
    names = config.get("architectures")
    return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None


def has_remote_code(config: Mapping[str, Any]) -> bool:
    return bool(config.get("auto_map"))


def model_classes(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """transformers' classes for this config, each with the auto classes' tasks that it serves.

    The one that the config names is first, if transformers has it. The bare model comes next.
    """
    kind = config.get("model_type")
    if not isinstance(kind, str):
        raise Unchecked("config.json names no model_type, so it is not transformers'")
    require("transformers")
    harmless(config)  # A refusal need not wait for the imports.
    with quietly():
        import transformers
        from transformers.models.auto import modeling_auto as auto

        if kind not in transformers.CONFIG_MAPPING:
            if has_remote_code(config):
                raise Unchecked(f"the model type {kind[:80]!r} is remote code, which is never run")
            version = libraries.version("transformers")
            raise Unchecked(f"transformers {version} has no model type {kind[:80]!r}")
        found: dict[str, list[str]] = {}
        if (name := named_class(config)) and _is_model_of(name, kind):
            found[name] = []
    tables = {k: v for k, v in vars(auto).items() if k.endswith("_MAPPING_NAMES") and "MODEL" in k}
    for task in sorted(tables, key=lambda task: task != "MODEL_MAPPING_NAMES"):
        names = tables[task].get(kind, ())
        for name in [names] if isinstance(names, str) else names:
            found.setdefault(name, []).append(task)
    if not found:
        raise Unchecked(f"transformers has no model class for the type {kind!r}")
    return dict(sorted(found.items(), key=lambda item: item[0] != named_class(config)))


def _is_model_of(name: str, kind: str) -> bool:
    import transformers

    try:
        cls = getattr(transformers, name)
        if getattr(cls, "is_dummy", False):  # It needs another library, and will say which.
            return True
        # Whisper's decoder and the like have a config class that is not their model type's.
        home = transformers.CONFIG_MAPPING[kind].__module__.rpartition(".")[0]
        return issubclass(cls, transformers.PreTrainedModel) and (
            cls.__module__.startswith(f"{home}.") or cls.config_class.model_type == kind
        )
    except (AttributeError, ImportError, RuntimeError, TypeError):
        return False


def empty_model(config: Mapping[str, Any], name: str, tensors: int) -> Any:
    """Build the class of this name, tied as after loading, for a checkpoint of so many tensors."""
    with quietly():
        import transformers
        from transformers import modeling_utils

    values = json.loads(json.dumps(harmless(config)))
    with building(name, tensors), ExitStack() as stack:
        cls = getattr(transformers, name)
        init = sys.modules.get("transformers.initialization", modeling_utils)
        stack.enter_context(init.no_init_weights())
        if hasattr(init, "meta_device_safe_creation_ops"):
            stack.enter_context(init.meta_device_safe_creation_ops())
        for setting in ("quantization_config", "dtype", "torch_dtype"):
            values.pop(setting, None)
        config_class = transformers.CONFIG_MAPPING[values["model_type"]]
        made = config_class.from_dict(_with_floats(config_class, values))
        wanted = getattr(cls, "config_class", None)
        if isinstance(wanted, type) and not isinstance(made, wanted):
            parts = (each for each in vars(made).values() if isinstance(each, wanted))
            made = next(parts, made)
        model = cls(made)
        for module in reversed(list(model.modules())):
            if isinstance(module, transformers.PreTrainedModel):
                module.tie_weights()
    return model


def _with_floats(config_class: Any, values: dict[str, Any]) -> Any:
    """From version 5, infinity and NaN are written as objects, which ``from_dict`` rejects."""
    return getattr(config_class, "_decode_special_floats", dict)(values)
