"""The tensors of an adapter, from ``adapter_config.json`` and its base model's config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.weights.adapters import adapter_keys
from pytest_zero3.weights.loading.isolation import Unchecked, building, harmless, quietly
from pytest_zero3.weights.loading.models import empty_model, model_classes, named_class, require
from pytest_zero3.weights.loading.renaming import Renaming, Shapes

PREFIX = "base_model.model."
#: peft's task types, where transformers' auto classes have another word for them.
_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
}
#: Settings that only choose first values, for which peft would want weights, data or a tokenizer.
_NEUTRAL = {
    "init_lora_weights": True,
    "loftq_config": {},
    "eva_config": None,
    "corda_config": None,
    "prompt_tuning_init": "RANDOM",
    "tokenizer_kwargs": None,
    "base_model_name_or_path": None,
    "inference_mode": False,
}


@dataclass(frozen=True)
class AdapterShapes:
    #: The class of the base model.
    base: str
    #: Each key that the file may hold.
    shapes: Shapes
    required: frozenset[str]
    #: The keys that are copies of the base's embeddings, whose vocabulary may have been resized.
    embeddings: frozenset[str]
    renaming: Renaming
    #: The base model's own keys.
    base_keys: Mapping[str, object]


def base_classes(adapter: Mapping[str, Any], base: Mapping[str, Any]) -> list[str]:
    """The classes that the adapter may have been trained on, the likeliest first."""
    classes = model_classes(base)
    task = str(adapter.get("task_type"))
    table = f"MODEL_FOR_{_TASKS.get(task, task)}_MAPPING_NAMES"
    mapping = adapter.get("auto_mapping")
    stated = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    return sorted(
        classes,
        key=lambda name: (name != stated, table not in classes[name], name != named_class(base)),
    )


def adapter_shapes(
    adapter: Mapping[str, Any], base: Mapping[str, Any], name: str, tensors: int
) -> AdapterShapes:
    found = _shapes(json.dumps(harmless(adapter)), json.dumps(base), name, tensors)
    if isinstance(found, Unchecked):
        raise Unchecked(*found.args)
    return found


@lru_cache(maxsize=8)
def _shapes(adapter: str, base: str, name: str, tensors: int) -> AdapterShapes | Unchecked:
    try:
        return _build(json.loads(adapter), json.loads(base), name, tensors)
    except Unchecked as reason:
        return reason


def _build(values: dict[str, Any], base: dict[str, Any], name: str, tensors: int) -> AdapterShapes:
    require("peft")
    with quietly():
        import peft

    kind = values["peft_type"]
    if kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise Unchecked(f"peft {libraries.version('peft')} has no method {kind!r}")
    if kind == "XLORA":
        raise Unchecked("X-LoRA is built from other adapters' files")
    values.update({key: value for key, value in _NEUTRAL.items() if key in values})
    if kind in ("LORA", "ADALORA"):  # Their ranks are checked apart, as peft's look-up is slow.
        values.update({key: {} for key in ("rank_pattern", "alpha_pattern") if values.get(key)})
    # An adapter has far fewer tensors than its base, so the base gets an allowance of its own.
    model = empty_model(base, name, tensors + 25_000)
    with building(f"{kind} on {name}", tensors + 25_000):
        renaming, base_keys = Renaming(model), dict(model.state_dict())
        vocabulary = _vocabulary(model)
        config = peft.PeftConfig.from_peft_type(**values)
        model = peft.get_peft_model(model, config)
        state = model.state_dict(keep_vars=True)
        keys = adapter_keys(model, {key: id(each) for key, each in state.items()})["default"]
    shapes = {saved: tuple(state[live].shape) for saved, live in keys.sources.items()}
    return AdapterShapes(
        name,
        shapes,
        frozenset(shapes.keys() - set(keys.optional)),
        frozenset(key for key, shape in shapes.items() if vocabulary in shape),
        renaming,
        base_keys,
    )


def _vocabulary(model: Any) -> int | None:
    try:
        return int(model.get_input_embeddings().weight.shape[0])
    except (AttributeError, NotImplementedError):
        return None


def prompt_encoder(adapter: Mapping[str, Any], width: int) -> Any:
    """The module that computes a prompt from embeddings of this width."""
    require("peft")
    with quietly():
        import peft

    values = harmless(dict(adapter))
    values.update({key: value for key, value in _NEUTRAL.items() if key in values})
    with building(f"a {values['peft_type']} encoder", 0):
        config = peft.PeftConfig.from_peft_type(**values)
        config.token_dim = width
        encoder = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
        if config.peft_type != "CPT":
            return encoder(config)
        config.inference_mode = True  # Otherwise it starts from the base's embeddings.
        return encoder(config, None)
