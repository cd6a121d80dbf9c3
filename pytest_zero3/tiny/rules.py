"""The values that make any transformers config tiny, from rules on the names of its settings.

`sizes` has the common names. The rules here take the rest, and keep the equalities among the
defaults, such as a projection being as wide as the model that it feeds.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_zero3.tiny.constraints import Values, fit
from pytest_zero3.tiny.depth import cut_layers
from pytest_zero3.tiny.quirks import QUIRKS
from pytest_zero3.tiny.sizes import (
    EVEN_WIDTH,
    HEAD_COUNT,
    HEAD_SIZE,
    IMAGE,
    LAYER_COUNT,
    LAYERS,
    ODD_WIDTH,
    PATCH,
    SIZES,
    WIDTHS,
)
from pytest_zero3.tiny.tokenizer import PAD, VOCABULARY

_BUILT = {
    name: size.built for size in SIZES if size.built is not None for name in size.names.split()
}
_TOKEN = re.compile(r"token_(id|index)s?$|_(start|end|patch|newline|res|loc|mask|subpatch)_id$")
#: Settings that some configs leave unset, although their models need them.
_UNSET = re.compile(
    r"^(n_shared_experts|top_k_experts|indexer_(\w+_heads|head_dim|budget|\w+_ratio))$"
)
_LAYOUT = re.compile(r"pattern|interval|use_sliding|window_layers|first_k_dense|_step$")
_OWN = "settings of each layer"
_LARGE = 10_007
#: The first pattern that a name matches gives its value. None leaves the default.
_RULES = [
    (re.compile(pattern), value)
    for pattern, value in (
        (r"^codebook_size$", 64),
        (r"vocab_size|_vocab$|^num_embeddings$", len(VOCABULARY)),
        (r"layer_period$", LAYER_COUNT),
        (r"layer_offset$|shared_experts$|channel_multiplier", 1),
        (r"base_channels", 32),  # They are normalised in 32 groups.
        (r"num_filters", 2),
        (r"indexer_(budget|compress_ratio)", 2),
        (r"shared_layers|nextn|mtp", 0),
        (r"first_k_dense|num_dense_layers|groups?$", 1),
        (r"(kv|key_value)_heads$", 1),
        (r"heads?$", HEAD_COUNT),
        (r"head_?(dim|size)$|d_head$|dim_head$|kv_channels|rank$|state_size$|d_state$", HEAD_SIZE),
        (r"(layers?|blocks|^depth)$|layers_per_stack", LAYER_COUNT),
        (r"experts_per_tok|top_?k_experts|moe_(top_?)?k$|experts_per_token", 2),
        (r"(num|n|routed)_experts$|expert_num$", 3),
        (r"^patch_size$", PATCH),
        (r"^(max_|min_)?image_size$", IMAGE),
        (r"num_position_embeddings|num_patches", (IMAGE // PATCH) ** 2),
        (r"tokens_per_image|query_tokens|n_latents|num_latents|query_num", 4),
        (r"source_positions", 16),
        (r"max_\w*(position|seq_len)|n_ctx|context_length", 131),
        (r"patch|image|window|kernel|stride|chunk|block_size|mel|feature_size|rate", None),
        (r"intermediate|ffn|mlp_dim|dff|d_inner|dim_ff|feed_forward|expert", 48),
        (r"(dim|size|channels|width|filters|d_model|embd)s?($|_)", EVEN_WIDTH),
    )
]


def _is_config(value: object) -> bool:
    return hasattr(value, "model_type") and hasattr(value, "to_dict")


def _settings(config: Any) -> Values:
    return {name: value for name, value in vars(config).items() if not name.startswith("_")}


def _tree(config: Any) -> Iterator[Any]:
    yield config
    for value in _settings(config).values():
        if _is_config(value):
            yield from _tree(value)


class Shrinker:
    """Gives the tiny values of one default config, and of those nested in it."""

    def __init__(self, default: Any, odd: bool) -> None:
        self._default = default
        self._built = _BUILT | (dict.fromkeys(WIDTHS.split(), ODD_WIDTH) if odd else {})
        self._width = self._built["hidden_size"]
        settings = [item for each in _tree(default) for item in _settings(each).items()]
        self._widths = {v for k, v in settings if k in WIDTHS.split() and type(v) is int}
        # Markers for images and the like take the last ids of the vocabulary.
        named = (v for k, v in settings if _TOKEN.search(k) and k not in _BUILT)
        ids = {
            i for v in named for i in (v if isinstance(v, list | tuple) else [v]) if type(i) is int
        }
        large = sorted(each for each in ids if each >= len(VOCABULARY))
        self._tokens = {old: len(VOCABULARY) - 1 - place for place, old in enumerate(large)}

    def values(self, overrides: Mapping[str, Any]) -> Values:
        """The user's ``overrides`` are not applied, but the layers are chosen to suit them."""
        return self._values(self._default, overrides)

    def _values(self, default: Any, overrides: Mapping[str, Any]) -> Values:
        fields = _settings(default) | _optional_vision(default)
        declared = inspect.signature(type(default)).parameters
        # A setting without a default of its own is worked out from the rest.
        derived = {name for name, each in declared.items() if each.default is None}
        given = {*declared, *default.attribute_map.values()} - derived
        values: Values = {}
        for name, value in fields.items():
            is_list = isinstance(value, list | tuple)
            if _is_config(value):
                values[name] = {"model_type": value.model_type, **self._values(value, {})}
            elif isinstance(value, float) and ("dropout" in name or name.endswith("drop")):
                values[name] = 0.0
            elif name in self._built and not is_list:
                values[name] = self._built[name]
            elif value is None and _UNSET.search(name) and name in declared:
                values[name] = self._small(name, _LARGE)
            elif (name in given or is_list) and (small := self._small(name, value)) != value:
                values[name] = small
        values |= self._depth(default, values, overrides)
        if getattr(default, "is_encoder_decoder", False):
            values["decoder_start_token_id"] = PAD
        fit(default, fields, values)
        if any(map(_LAYOUT.search, overrides)):  # The user lays the layers out.
            values = {k: v for k, v in values.items() if not (k in derived and "layer_types" in k)}
        return _merged(values, QUIRKS.get(default.model_type, {}))

    def _small(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and all(type(each) is int for each in value):
            if name == "depths":
                return [1] * len(value)
            if "heads" in name or re.search(r"(dim|size|channel)s?$|token|multiplier", name):
                single = re.sub("(dim|size)s$", r"\1", name)
                return type(value)(self._small(single, each) for each in value)
        if type(value) is not int or value <= 0:
            return value
        if _TOKEN.search(name):
            return self._tokens.get(value, value)
        if name in self._built:
            return self._built[name]
        small = next((small for pattern, small in _RULES if pattern.search(name)), None)
        if small is None:
            return value
        if value in self._widths and small in (48, EVEN_WIDTH):
            return self._width
        is_exact = small in (HEAD_COUNT, IMAGE) and (value > 1)
        return small if is_exact else min(small, value)

    def _depth(self, default: Any, values: Values, overrides: Mapping[str, Any]) -> Values:
        fields = _settings(default)
        name = next((n for n in f"{LAYERS} depth".split() if type(fields.get(n)) is int), None)
        if name is None:
            return {}
        lists = {k: values.get(k, v) for k, v in fields.items() if k != "architectures"}
        lists |= _own_settings_of_layers(default)
        count, lists = cut_layers(lists, fields[name], overrides.get(name))
        if _OWN in lists:
            lists["per_layer_config"] = {
                place: {k: self._small(k, v) for k, v in own.items() if "heads" not in k}
                for place, own in enumerate(lists.pop(_OWN))
                if own
            }
        return {name: count, **lists}


def _own_settings_of_layers(default: Any) -> Values:
    """The settings in which each layer departs from the config, where any does."""
    own = {int(k): v for k, v in (default.to_dict().get("per_layer_config") or {}).items()}
    layers = range(default.num_hidden_layers if own else 0)
    return {_OWN: [own.get(layer, {}) for layer in layers]} if own else {}


def _optional_vision(default: Any) -> Values:
    """A vision tower for a config that has none by default."""
    cls = getattr(default, "sub_configs", {}).get("vision_config")
    is_absent = hasattr(cls, "model_type") and default.vision_config is None
    return {"vision_config": cls()} if cls and is_absent else {}


def _merged(values: Values, more: Mapping[str, Any]) -> Values:
    """Lay ``more`` over the values, and over those of nested configs."""
    nested = {
        name: _merged(values[name], value)
        for name, value in more.items()
        if isinstance(value, dict)
        and "model_type" in (values.get(name) or ())
        and "model_type" not in value
    }
    return {**values, **more, **nested}
