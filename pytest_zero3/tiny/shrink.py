"""The config of a real model, cut down to that of a twin: same kinds of layer, ties, vocabulary."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from pytest_zero3.tiny.sizes import HEAD_COUNT, HEAD_SIZE, HEADS, LAYER_COUNT, LAYERS, SIZES

Values = dict[str, Any]

_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv")


def _defaults(model_type: object) -> Values:
    """The defaults of a model type's config class, which a config.json may leave out."""
    import transformers

    # Some classes have no defaults, and remote code has no class here.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return dict(transformers.CONFIG_MAPPING[model_type]().to_dict())
    return {}


def _first(values: Values, names: str) -> Any:
    return next((values[name] for name in names.split() if values.get(name)), None)


def shrink(given: Values, inherited: Values | None = None) -> Values:
    """Shrink the values of a config.json. ``inherited`` are a nested config's defaults."""
    defaults = _defaults(given.get("model_type")) or inherited or {}
    whole = defaults | given
    small = {key: value for key, value in given.items() if key != "quantization_config"}
    for key, value in whole.items():
        if key.endswith("_config") and isinstance(value, dict) and key != "quantization_config":
            small[key] = shrink(given.get(key) or value, defaults.get(key))
    for size in SIZES:
        for name in size.names.split():
            if size.twin is not None and type(whole.get(name)) is int:
                small[name] = min(size.twin, whole[name]) if size.is_limit else size.twin
    heads = _first(whole, HEADS)
    for name in _KEY_VALUE_HEADS:
        if type(whole.get(name)) is int:
            small[name] = HEAD_COUNT if given.get(name, heads) == heads else 1
    _keep_unlike_layers(small, _first(whole, f"{LAYERS} depth"))
    _keep_backbone_outputs(small, whole)
    _fit_rotary(small)
    return small


def at_full_width(real: Values, small: Values) -> Values:
    """The real config with only the layers of the small one, whose model is quick to build."""
    wide = {key: value for key, value in real.items() if key != "quantization_config"}
    for key, value in small.items():
        if key.endswith("_config") and isinstance(value, dict) and "layer" not in key:
            wide[key] = at_full_width(real.get(key) or {}, value)
        elif re.search(r"layer|^depth$|first_k_dense|^model_type$", key):
            wide[key] = value
    return wide


def _keep_unlike_layers(small: Values, count: object) -> None:
    """Cut each per-layer list down to its first value and the first one that differs from it."""
    for key, value in small.items():
        if "layer" in key and isinstance(value, list) and LAYER_COUNT < len(value) == count:
            small[key] = [value[0], next((each for each in value if each != value[0]), value[0])]


def _keep_backbone_outputs(small: Values, whole: Values) -> None:
    """A backbone hands on the states of some of its layers, so it keeps one layer for each."""
    outputs = whole.get("out_features") or whole.get("out_indices")
    if isinstance(outputs, list | tuple) and "num_hidden_layers" in small and "depths" not in whole:
        last = small["num_hidden_layers"] = max(len(outputs), LAYER_COUNT)
        small["out_indices"] = list(range(last - len(outputs) + 1, last + 1))
        small["out_features"] = [f"stage{each}" for each in small["out_indices"]]
        small.pop("stage_names", None)


def _fit_rotary(small: Values) -> None:
    keys = [key for key in ("rope_scaling", "rope_parameters") if isinstance(small.get(key), dict)]
    small.update({key: dict(small[key]) for key in keys})
    rotated = HEAD_SIZE
    for part in (small, *(small[key] for key in keys)):
        for name in ("partial_rotary_factor", "rotary_pct"):
            if share := part.get(name):
                rotated = max(2, int(HEAD_SIZE * share) // 2 * 2)
                part[name] = rotated / HEAD_SIZE
    for rope in (small[key] for key in keys):
        for name in {"short_factor", "long_factor"} & rope.keys():
            rope[name] = rope[name][: rotated // 2]
        if "mrope_section" in rope:
            rope["mrope_section"] = [rotated // 2 - 2, 1, 1]
