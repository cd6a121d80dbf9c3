"""Random transformers models of a few thousand parameters."""

from __future__ import annotations

import difflib
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.tiny.sizes import HEAD_COUNT, HEAD_SIZE, ODD_WIDTH, SIZES, WIDTHS
from pytest_zero3.tiny.tokenizer import PAD

#: The types that take an odd width, by itself or beside a head size of their own.
_ODD = {"gpt2", "bert", "roberta", "distilbert", "t5", "bart", "opt"}
_ODD_WITH_HEAD_SIZE = {
    *("llama", "mistral", "qwen2", "qwen3", "phi3"),
    *("gemma", "gemma2", "gemma3", "gemma3_text"),
}

_HEADS = {
    "causal-lm": "AutoModelForCausalLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "masked-lm": "AutoModelForMaskedLM",
    "classifier": "AutoModelForSequenceClassification",
    "none": "AutoModel",
}


def _small_values(default: Any, odd: bool) -> dict[str, Any]:
    import transformers

    fields = vars(default)
    sizes = {
        name: size.built for size in SIZES if size.built is not None for name in size.names.split()
    }
    if odd:
        sizes |= dict.fromkeys(WIDTHS.split(), ODD_WIDTH)
    values: dict[str, Any] = {name: value for name, value in sizes.items() if name in fields}
    for name, value in fields.items():
        if isinstance(value, transformers.PretrainedConfig):
            values[name] = {"model_type": value.model_type, **_small_values(value, odd)}
        elif isinstance(value, float) and ("dropout" in name or name.endswith("drop")):
            values[name] = 0.0
    if getattr(default, "is_encoder_decoder", False):
        values["decoder_start_token_id"] = PAD
    if "num_local_experts" in values and "intermediate_size" in values:
        values["intermediate_size"] = 8  # the experts' grouped matmul needs rows of 16 bytes
    if odd and default.model_type in _ODD_WITH_HEAD_SIZE:
        values["head_dim"] = HEAD_SIZE
    return values


def _usual_head(model_type: str) -> str:
    from transformers.models.auto import modeling_auto as auto

    for head, types in (
        ("seq2seq-lm", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        ("masked-lm", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        ("causal-lm", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ):
        if model_type in types:
            return head
    return "none"


def small_config(model_type: str, overrides: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        guesses = difflib.get_close_matches(model_type.lower(), transformers.CONFIG_MAPPING.keys())
        raise Zero3Error(
            f"transformers {transformers.__version__} has no model type {model_type!r}; "
            f"use a config.json's model_type, such as {', '.join(guesses or ['gpt2', 'llama'])}"
        )
    cls = transformers.CONFIG_MAPPING[model_type]
    odd = model_type in _ODD or (
        model_type in _ODD_WITH_HEAD_SIZE and libraries.satisfied("transformers>=4.48")
    )
    overrides = {cls.attribute_map.get(name, name): value for name, value in overrides.items()}
    values = _small_values(cls(), odd)
    # A width of the user's own needs a number of heads that divides it.
    if width := next((overrides[name] for name in WIDTHS.split() if name in overrides), None):
        heads = {
            name: 2 - width % 2 for name in values if "head" in name and values[name] == HEAD_COUNT
        }
        values |= heads if width % HEAD_COUNT else {}
    return cls(**values | overrides)


def build_model(
    model_type: str = "gpt2", *, head: str | None = None, seed: int = 0, **config: Any
) -> Any:
    """A model of this transformers type, the same on every rank and in every run.

    ``head`` is one of "causal-lm", "seq2seq-lm", "masked-lm", "classifier" and "none"; the default
    is the type's usual language-model head. Other arguments go to the config.
    """
    __tracebackhide__ = True
    libraries.require("tiny_model", "transformers")
    import torch
    import transformers

    if head is not None and head not in _HEADS:
        raise Zero3Error(f"tiny_model has no head {head!r}; use one of {', '.join(_HEADS)}")
    dtype = config.pop("dtype", None) or config.pop("torch_dtype", None)
    made = small_config(model_type, config)
    auto = getattr(transformers, _HEADS[head or _usual_head(model_type)])
    name = "dtype" if libraries.satisfied("transformers>=4.56") else "torch_dtype"
    with torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    ):
        torch.manual_seed(seed)
        return auto.from_config(made, **({name: dtype} if dtype else {}))
