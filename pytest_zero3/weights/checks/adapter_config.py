"""Shapes and keys against peft's ``adapter_config.json``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.checks.model_config import number
from pytest_zero3.weights.checks.shapes import mismatch
from pytest_zero3.weights.findings import ADAPTER_NEEDS, Finding, Tally, finding
from pytest_zero3.weights.peft_names import DORA_VECTOR, KEY_MARKERS, LORA_HALF, PROMPT, other_half

_MULTITASK = "MULTITASK_PROMPT_TUNING"
_PROMPTS = ("PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE", _MULTITASK)


def is_prompt(config: Mapping[str, Any]) -> bool:
    """Whether the adapter is a prompt, whose shape its own config gives."""
    return config.get("peft_type") in _PROMPTS


def check_adapter_config(weights: Weights) -> list[Finding]:
    config = weights.adapter_config
    if config is None:
        return []
    tally = Tally()
    kind = config.get("peft_type")
    if not isinstance(kind, str) or not re.fullmatch("[A-Z0-9_]+", kind):
        return [
            finding(
                "damaged-file",
                "the config names no peft_type that peft would accept",
                path=weights.path and weights.path.with_name("adapter_config.json"),
                expected="a name such as 'LORA'",
                found=repr(kind),
                cause="it was edited by hand, or is not peft's",
                fix="correct peft_type, or save the adapter again",
            )
        ]
    if kind == "LORA":
        _lora(weights, config, tally)
    elif is_prompt(config):
        _prompt(weights, config, tally)
    _modules_to_save(weights, config, tally)
    findings = tally.findings()
    marker = KEY_MARKERS.get(kind)
    if marker and not any(marker in key for key in weights):
        findings.append(finding("missing-keys", f"the adapter holds no {marker}* tensor"))
    return findings


def _lora(weights: Weights, config: dict[str, Any], tally: Tally) -> None:
    ranks_of = _Ranks(config)
    for key, spec in weights.specs.items():
        match = LORA_HALF.fullmatch(key)
        if not match:
            continue
        if other_half(match) not in weights:
            tally.add("missing-keys", other_half(match), ADAPTER_NEEDS)
        magnitude = f"{match['layer']}.{DORA_VECTOR}"
        has_magnitude = magnitude in weights or f"{magnitude}.weight" in weights
        if config.get("use_dora") and match["half"] == "A" and not has_magnitude:
            tally.add("missing-keys", magnitude, ADAPTER_NEEDS)
        ranks = ranks_of(match["layer"])
        # Block-diagonal LoRA stores one half packed.
        if len(spec.shape) < 2 or not all(ranks) or config.get("use_bdlora"):
            continue
        axis = "AB".index(match["half"])
        size = spec.shape[axis]
        # A targeted parameter stacks one adapter per expert; a grouped convolution splits B.
        stacked = config.get("target_parameters") and any(size % rank == 0 for rank in ranks)
        split = axis and len(spec.shape) > 2 and size and ranks[0] % size == 0
        if not size or not (size in ranks or stacked or split):
            expected = (*spec.shape[:axis], ranks[0], *spec.shape[axis + 1 :])
            said = f"{list(expected)} for r={ranks[0]} in adapter_config.json"
            tally.add("config-mismatch", key, expected=said, found=spec.dims)


class _Ranks:
    """Gives the ranks that a layer may have. Methods such as EVA write a pattern for each layer."""

    def __init__(self, config: dict[str, Any]) -> None:
        given = config.get("rank_pattern")
        given = given if isinstance(given, dict) else {}
        self._usual = [number(config, "r")]
        if config.get("target_parameters"):  # Their patterns name the parameter, which keys do not.
            self._usual += {number(given, pattern) for pattern in given}
            given = {}
        self._names: dict[str, tuple[int, int]] = {}
        self._patterns = []
        for place, pattern in enumerate(given):
            if re.fullmatch(r"\w+(\.\w+)*", pattern):
                self._names[pattern] = place, number(given, pattern)
                continue
            with suppress(re.error):
                compiled = re.compile(rf"(.*\.)?({pattern})")
                self._patterns.append((compiled, (place, number(given, pattern))))

    def __call__(self, layer: str) -> list[int]:
        name = layer.removeprefix("base_model.model.")
        ends = (name.split(".", cut)[-1] for cut in range(name.count(".") + 1))
        matches = [self._names[end] for end in ends if end in self._names]
        matches += [entry for pattern, entry in self._patterns if pattern.fullmatch(name)]
        return [min(matches)[1]] if matches else self._usual


def _prompt(weights: Weights, config: dict[str, Any], tally: Tally) -> None:
    for key in (
        ("prefix_task_cols", "prefix_task_rows") if config["peft_type"] == _MULTITASK else ()
    ):
        if key not in weights:
            tally.add("missing-keys", key, ADAPTER_NEEDS)
    spec = weights.specs.get(PROMPT)
    if spec is None:
        tally.add("missing-keys", PROMPT, ADAPTER_NEEDS)
        return
    tokens, width = number(config, "num_virtual_tokens"), number(config, "token_dim")
    if config["peft_type"] in ("PREFIX_TUNING", "CARTRIDGE"):
        expected = (tokens, 2 * number(config, "num_layers") * width)
    else:
        expected = (tokens * (number(config, "num_transformer_submodules") or 1), width)
    if all(expected) and spec.shape != expected:
        code = mismatch(spec, expected) or "config-mismatch"
        said = f"{list(expected)} by adapter_config.json"
        tally.add(code, PROMPT, expected=said, found=spec.dims)


def _modules_to_save(weights: Weights, config: dict[str, Any], tally: Tally) -> None:
    """Require the modules to save that are sure to exist. peft ignores a name that matches none."""
    names = config.get("modules_to_save")
    if not isinstance(names, list) or config.get("ensure_weight_tying"):
        return
    is_llama_like = any(re.search(r"\.model\.layers\.\d+\.self_attn\.", key) for key in weights)
    sure = ["embed_tokens"] if is_llama_like else []
    if is_llama_like and config.get("task_type") == "CAUSAL_LM":
        sure.append("lm_head")
    for name in sure:
        if name in names and not any(f".{name}." in key for key in weights):
            tally.add("missing-keys", f"{name}.weight", ADAPTER_NEEDS)
