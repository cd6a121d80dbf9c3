"""The values that make any transformers config tiny, from rules on the names of its settings.

`sizes` has the common names. The rules here take the rest, and keep the equalities among the
defaults, such as a projection being as wide as the model that it feeds.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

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

Values = dict[str, Any]

_BUILT = {
    name: size.built for size in SIZES if size.built is not None for name in size.names.split()
}
_TOKEN = re.compile(r"token_(id|index)s?$|_(start|end|patch|newline|res|loc|mask|subpatch)_id$")
#: Settings that some configs leave unset, although their models need them.
_UNSET = re.compile(
    r"^(n_shared_experts|top_k_experts|indexer_(\w+_heads|head_dim|budget|\w+_ratio))$"
)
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
        return self._values(self._default, overrides)

    def _values(self, default: Any, overrides: Mapping[str, Any]) -> Values:
        fields = _settings(default) | _optional_vision(default)
        declared = inspect.signature(type(default)).parameters
        given = {name for name, each in declared.items() if each.default is not None}
        given |= {*default.attribute_map.values()} - declared.keys()
        values: Values = {}
        for name, value in fields.items():
            if _is_config(value):
                values[name] = {"model_type": value.model_type, **self._values(value, {})}
            elif isinstance(value, float) and ("dropout" in name or name.endswith("drop")):
                values[name] = 0.0
            elif name in self._built and not isinstance(value, list | tuple):
                values[name] = self._built[name]
            elif value is None and _UNSET.search(name) and name in declared:
                values[name] = self._small(name, _LARGE)
            # What has no default of its own is worked out from the rest.
            elif (name in given or isinstance(value, list | tuple)) and (
                small := self._small(name, value)
            ) != value:
                values[name] = small
        values |= self._depth(fields | _own_settings_of_layers(default), values, overrides)
        if _OWN in values:
            values["per_layer_config"] = {
                place: {
                    name: self._small(name, value)
                    for name, value in own.items()
                    if "heads" not in name
                }
                for place, own in enumerate(values.pop(_OWN))
                if own
            }
        _fit_attention(default, fields, values)
        if getattr(default, "is_encoder_decoder", False):
            values["decoder_start_token_id"] = PAD
        _fit_experts(fields, values)
        _fit_state_space(fields, values)
        _fit_images(fields, values)
        return merged(values, QUIRKS.get(default.model_type, {}))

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

    def _depth(self, fields: Values, values: Values, overrides: Mapping[str, Any]) -> Values:
        name = next((n for n in f"{LAYERS} depth".split() if type(fields.get(n)) is int), None)
        if name is None:
            return {}
        lists = {k: values.get(k, v) for k, v in fields.items() if k != "architectures"}
        count, lists = cut_layers(lists, fields[name], overrides.get(name))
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


def _fit_experts(fields: Values, values: Values) -> None:
    has_own_size = "moe_intermediate_size" in fields and "num_local_experts" not in fields
    if (
        "intermediate_size" in values
        and any("experts" in name for name in values)
        and not has_own_size
    ):
        values["intermediate_size"] = 8  # the experts' grouped matmul needs rows of 16 bytes
    if fields.get("num_experts_per_tok") == 1:
        values["num_experts_per_tok"] = 1


def _fit_state_space(fields: Values, values: Values) -> None:
    """Mamba's heads must fill its expanded width."""
    inner = EVEN_WIDTH * (fields.get("mamba_expand") or fields.get("expand") or 0)
    heads = ("mamba_n_heads", "mamba_num_heads", "num_heads")
    if inner and (name := next((name for name in heads if name in fields), None)):
        values[name] = inner // HEAD_SIZE
        values |= {
            k: v for k, v in (("mamba_d_ssm", inner), ("mamba_d_head", HEAD_SIZE)) if k in fields
        }


def _fit_images(fields: Values, values: Values) -> None:
    if "depths" in fields and "image_size" in fields:  # Each stage halves the image.
        values["image_size"] = 4 * IMAGE
        values |= {"window_size": 2} if type(fields.get("window_size")) is int else {}
    if fields.get("image_grid_pinpoints"):
        values["image_grid_pinpoints"] = [[IMAGE, IMAGE]]


def _fit_attention(default: Any, fields: Values, values: Values) -> None:
    if "kv_lora_rank" in fields and "num_key_value_heads" in values:  # Latent attention
        values["num_key_value_heads"] = HEAD_COUNT
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := fields.get(name), dict):
            fitted = _fit_rotary(rope, default)
            values |= {name: fitted} if fitted != rope else {}
    if (share := fields.get("partial_rotary_factor")) and share < 0.5:
        values["partial_rotary_factor"] = 0.5


def _fit_rotary(rope: Values, default: Any) -> Values:
    """Rotate an even number of a head's values, shared out among time, height and width."""
    if any(isinstance(each, dict) for each in rope.values()):
        return {k: _fit_rotary(v, default) if isinstance(v, dict) else v for k, v in rope.items()}
    rope = dict(rope)
    share = rope.get("partial_rotary_factor") or 1
    if rope.get("rope_type") != "axial" and ("mrope_section" in rope or _has_sections(default)):
        return (
            rope
            | {"mrope_section": [2, 1, 1]}
            | ({"partial_rotary_factor": 1.0} if share < 1 else {})
        )
    if int(HEAD_SIZE * share) % 2 or HEAD_SIZE * share < 2:
        rope["partial_rotary_factor"] = 0.5
    return rope


def _has_sections(default: Any) -> bool:
    """Whether the model falls back on sections of its own, which fit only its real head size."""
    if "vocab_size" not in vars(default):
        return False
    try:
        module = import_module(type(default).__module__.replace("configuration_", "modeling_"))
    except ImportError:
        return False
    return "mrope_section" in inspect.getsource(module)


def merged(values: Values, more: Mapping[str, Any]) -> Values:
    """Lay ``more`` over the values, and over those of nested configs."""
    nested = {
        name: merged(values[name], value)
        for name, value in more.items()
        if isinstance(value, dict)
        and "model_type" in (values.get(name) or ())
        and "model_type" not in value
    }
    return {**values, **more, **nested}
