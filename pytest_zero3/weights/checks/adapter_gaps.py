"""Layers that an adapter must have lost, judged from its own keys where no base is at hand.

peft passes over a target that the base lacks, and hybrid models have attention in some layers
only. So these rules flag just the gaps that no usual model explains.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.findings import ADAPTER_NEEDS, Finding, Tally

_FIX = "save the adapter again; if its base really lacks these layers, give that with --base"
_IN_LAYER = re.compile(r"(?P<head>.*?\.)(?P<number>\d{1,4})(?P<tail>\..+)")
#: A module that has one of the first names has the others beside it.
_SIBLINGS = (
    ("q_proj k_proj v_proj", "q_proj k_proj v_proj"),
    ("query key value", "query key value"),
    ("q_lin k_lin v_lin", "q_lin k_lin v_lin"),
    ("q k v", "q k v"),
    ("gate_proj", "up_proj down_proj"),
    ("up_proj", "down_proj"),
    ("fc1 fc2", "fc1 fc2"),
)
_NARROWING = ("layers_to_transform", "exclude_modules", "layer_replication", "rank_pattern")


def check_gaps(weights: Weights) -> list[Finding]:
    config = weights.adapter_config or {}
    targets = config.get("target_modules")
    # A pattern, or a name with a layer's number in it, may choose any layers.
    if not isinstance(targets, list) or any(re.search(r"(^|\.)\d", str(each)) for each in targets):
        return []
    tally = Tally()
    for key in dict.fromkeys([*_lost_layers(weights, config), *_lost_targets(weights, config)]):
        tally.add("missing-keys", key, ADAPTER_NEEDS, fix=_FIX)
    return tally.findings()


def _lost_layers(weights: Weights, config: Mapping[str, Any]) -> list[str]:
    """The keys of the one gap in a series of layers that starts at 0."""
    if any(config.get(name) not in (None, {}, []) for name in _NARROWING):
        return []
    series: dict[tuple[str, str], set[int]] = {}
    for match in filter(None, map(_IN_LAYER.fullmatch, weights)):
        series.setdefault((match["head"], match["tail"]), set()).add(int(match["number"]))
    held: dict[tuple[str, int], set[str]] = {}
    for (head, tail), numbers in series.items():
        for number in numbers:
            held.setdefault((head, number), set()).add(tail)
    lost = []
    for (head, tail), numbers in series.items():
        gap = sorted(set(range(max(numbers))) - numbers)
        if 0 not in numbers or not gap or gap[-1] - gap[0] >= len(gap):
            continue
        # A layer that has keys of its own is of another kind.
        if all(held.get((head, number), set()) <= held[head, 0] for number in gap):
            lost += [f"{head}{number}{tail}" for number in gap]
    return lost


def _lost_targets(weights: Weights, config: Mapping[str, Any]) -> list[str]:
    """The keys of a target that has none at all, although its sibling has."""
    present = {part for key in weights for part in key.split(".")}
    if config.get("exclude_modules") or _has_latent_attention(weights):
        return []
    lost = []
    for witnesses, siblings in _SIBLINGS:
        witness = next((name for name in witnesses.split() if name in present), None)
        for name in siblings.split() if witness else ():
            if name in config["target_modules"] and name not in present:
                keys = (key for key in weights if f".{witness}." in key)
                lost += [key.replace(f".{witness}.", f".{name}.") for key in keys]
    return lost


def _has_latent_attention(weights: Weights) -> bool:
    """DeepSeek's attention has no k_proj or v_proj, and its queries are wider than its output."""
    queries = next((k for k in weights if k.endswith(".q_proj.lora_B.weight")), "")
    output = weights.specs.get(queries.replace(".q_proj.lora_B.", ".o_proj.lora_A."))
    is_wider = output is not None and weights.specs[queries].shape[:1] > output.shape[1:]
    return is_wider or any(".kv_b_proj." in key for key in weights)
