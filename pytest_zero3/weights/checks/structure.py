"""Faults that show in names and shapes without a reference."""

from __future__ import annotations

import re
from typing import Any

from pytest_zero3.weights.base import FLOATS, Spec, Weights
from pytest_zero3.weights.findings import Finding, Tally, finding
from pytest_zero3.weights.names import WRAPPERS
from pytest_zero3.weights.peft_names import MATRIX, saved_name

_MATRIX = re.compile(
    r"(^|\.)((([qkvo]|qkv|gate|up|down|gate_up|c)_proj|c_attn|c_fc|query_key_value"
    rf"|embed_tokens|word_embeddings|wte|wpe|lm_head)\.weight|{MATRIX})$"
)
_FLAT_BUFFER = re.compile(r"(^|\.)_?flat_param(_\d+)?$")
# Empty by design: quantization observers before they have seen data, and the like.
_MAY_BE_EMPTY = re.compile(r"(^|\.)(_extra_state|min_val|max_val|_?dummy\w*)$")
_PAYLOAD = re.compile(r"(weight|weight_packed|_blocks|W_q)$")
_QUANTIZED = re.compile(
    r"\.(weight\.(absmax|quant_map|quant_state\..+)|SCB|weight_scale(_inv)?|weight_format|W_q)$"
)


def quantized_keys(weights: Weights) -> set[str]:
    """The weights that are packed, so that their shapes say nothing."""
    packed = {f"{key[: m.start()]}.weight" for key in weights if (m := _QUANTIZED.search(key))}
    return packed | {key for key, spec in weights.specs.items() if spec.dtype not in FLOATS}


def check_shapes(weights: Weights, vouched: set[str]) -> list[Finding]:
    """Find placeholders and flattened tensors. The ``vouched`` keys match a reference's shapes."""
    tally = Tally()
    # FP8 keeps its shape.
    packed = quantized_keys(weights) - {k for k, s in weights.specs.items() if "float8" in s.dtype}
    for key, spec in weights.specs.items():
        if key in vouched:
            continue
        if spec.shape == (0,):
            is_weight = "float" in spec.dtype or _PAYLOAD.search(key)
            if is_weight and not _MAY_BE_EMPTY.search(key):
                tally.add("empty-tensors", key, found=spec.dims)
        elif len(spec.shape) == 1 and key not in packed and _should_be_matrix(key, weights.specs):
            tally.add("partial-tensors", key, expected="2 or more dimensions", found=spec.dims)
    return tally.findings()


def _should_be_matrix(key: str, specs: dict[str, Spec]) -> bool:
    if _MATRIX.search(key) or _FLAT_BUFFER.search(key):
        return True
    # A norm's weight is as long as its bias. A longer one was a linear layer's.
    bias = specs.get(key.removesuffix("weight") + "bias") if key.endswith("weight") else None
    return bias is not None and len(bias.shape) == 1 and 1 < bias.numel < specs[key].numel


def check_names(weights: Weights) -> list[Finding]:
    """Find names that no loader of this file would know. It is used only without a reference."""
    if weights.is_raw:  # It is only ever loaded back into the same wrappers.
        return []
    tally = Tally()
    for key in weights:
        if wrappers := WRAPPERS.intersection(key.split(".")):
            tally.add("wrapper-name-in-keys", key, found=min(wrappers))
    findings = tally.findings()
    if all(key.startswith("module.") for key in weights):
        findings.append(finding("key-prefix", "every key starts with 'module.'", keys=weights))
    named = [key for key in weights if saved_name(key) != key]
    if named and weights.is_adapter:
        expected = saved_name(named[0])
        findings.append(finding("adapter-name-in-keys", keys=named, expected=expected))
    elif named and weights.config is not None and not _has_own_adapters(weights.config):
        findings.append(
            finding(
                "adapter-name-in-keys",
                keys=named,
                cause="a model with adapters was saved as if it were a plain model",
                fix="call merge_and_unload() first, or save the adapter with peft",
            )
        )
    return findings


def _has_own_adapters(config: dict[str, Any]) -> bool:
    """Whether LoRA layers are part of the architecture, as Phi-4-multimodal's are."""
    # Latent attention has settings such as q_lora_rank, and no adapters.
    return any(
        re.search(r"(^|_)lora(_config|_adaptations)?$", name) and config[name] for name in config
    )
