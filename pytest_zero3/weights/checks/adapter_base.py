"""An adapter's keys and shapes against the one that peft builds on its base model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.checks.config_result import ConfigResult, Coverage
from pytest_zero3.weights.checks.shapes import mismatch
from pytest_zero3.weights.findings import ADAPTER_NEEDS, Tally
from pytest_zero3.weights.loading.adapters import (
    PREFIX,
    AdapterShapes,
    adapter_shapes,
    base_classes,
)
from pytest_zero3.weights.loading.isolation import Unchecked
from pytest_zero3.weights.peft_names import PROMPT, rank_axis


def check_on_base(weights: Weights, base: Mapping[str, Any]) -> ConfigResult:
    """Raises `Unchecked` where the libraries cannot say which keys are due."""
    config = weights.adapter_config
    assert config is not None
    reasons = []
    for name in base_classes(config, base):
        try:
            due = adapter_shapes(config, base, name, len(weights))
        except Unchecked as reason:
            reasons.append(str(reason))
            break
        names = {key: _as_built(key, due) for key in weights if key != PROMPT}
        missing = due.required.difference(names.values())
        strangers = [key for key, built in names.items() if built not in due.shapes]
        if missing and strangers:
            reasons.append(f"its keys, such as {strangers[0]}, are not those of one on {name}")
            continue
        tally = Tally()
        for key in due.shapes:
            if key in missing:
                tally.add("missing-keys", key, ADAPTER_NEEDS)
        for key, built in names.items():
            if built in due.shapes and not _fits(weights.specs[key], built, due, config):
                found, shape = weights.specs[key], due.shapes[built]
                said = f"{list(shape)} by the base model's config.json"
                code = mismatch(found, shape) or "config-mismatch"
                tally.add(code, key, expected=said, found=found.dims)
        exact = (k for k, built in names.items() if weights.specs[k].shape == due.shapes.get(built))
        coverage = Coverage(f"{config['peft_type']} on {name}")
        return ConfigResult(coverage, tally.findings(), frozenset(exact))
    raise Unchecked(reasons[0])


def _as_built(key: str, due: AdapterShapes) -> str:
    """The key's name in an adapter built now. Since it was saved, its layer may have moved."""
    for name in (key, f"{PREFIX}{key}", key.removesuffix(".weight")):
        if name in due.shapes:
            return name
    parts = key.removeprefix(PREFIX).split(".")
    for cut in range(len(parts) - 1, max(0, len(parts) - 4), -1):
        (route,) = due.renaming.routes([".".join([*parts[:cut], "weight"])], due.base_keys)
        name = ".".join([PREFIX + route.target.removesuffix(".weight"), *parts[cut:]])
        if not route.is_plain and name in due.shapes:
            return name
    return key


def _fits(found: Spec, key: str, due: AdapterShapes, config: Mapping[str, Any]) -> bool:
    """Compare shapes, but for the sizes that the two configs do not record."""
    shape = due.shapes[key]
    if len(found.shape) != len(shape):
        return False
    free = set()
    if config.get("rank_pattern"):
        free.add(rank_axis(key))
    if key in due.embeddings:  # Tokens may have been added.
        free.add(max(range(len(shape)), key=shape.__getitem__, default=None))
    heads = config.get("modules_to_save") or ()
    if config.get("task_type") != "CAUSAL_LM" and any(f"{head}." in key for head in heads):
        free.add(0)  # The number of labels
    sizes = enumerate(zip(found.shape, shape, strict=True))
    return all(ours == theirs or axis in free for axis, (ours, theirs) in sizes)
