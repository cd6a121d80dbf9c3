"""The config of a real model, cut down to that of a twin: same kinds of layer, ties, vocabulary."""

from __future__ import annotations

import contextlib
from typing import Any

Values = dict[str, Any]

_LAYERS = "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers"
_HEADS = (
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
)
_HEAD_COUNT, _HEAD_SIZE, _LAYER_COUNT = 5, 8, 2
#: These must agree with one another, so they are set even where the model's own are smaller.
_EXACT = {
    "hidden_size n_embd n_embed d_model dim word_embed_proj_dim embedding_size": 40,
    "embed_dim out_hidden_size projection_dim pooler_hidden_size": 40,
    _HEADS: _HEAD_COUNT,
    "head_dim d_kv kv_channels query_pre_attn_scalar": _HEAD_SIZE,
    "qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank": _HEAD_SIZE,
    "rotary_dim": 4,
}
_AT_MOST = {
    "intermediate_size n_inner d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim": 48,
    "ffn_hidden_size intermediate_size_mlp": 48,
    "moe_intermediate_size shared_expert_intermediate_size": 16,
    f"{_LAYERS} num_decoder_layers": _LAYER_COUNT,
    "num_local_experts num_experts n_routed_experts": 4,
    "num_experts_per_tok experts_per_token": 2,
    "n_group topk_group first_k_dense_replace": 1,
}
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv")


def _defaults(model_type: object) -> Values:
    """A config.json may leave out what its class takes for granted."""
    import transformers

    # Some classes have no defaults, and remote code has no class here.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return dict(transformers.CONFIG_MAPPING[model_type]().to_dict())
    return {}


def _first(values: Values, names: str) -> Any:
    return next((values[name] for name in names.split() if values.get(name)), None)


def shrink(given: Values, inherited: Values | None = None) -> Values:
    defaults = _defaults(given.get("model_type")) or inherited or {}
    whole = defaults | given
    small = {key: value for key, value in given.items() if key != "quantization_config"}
    for key, value in whole.items():
        if key.endswith("_config") and isinstance(value, dict) and key != "quantization_config":
            small[key] = shrink(given.get(key) or value, defaults.get(key))
    for table in (_EXACT, _AT_MOST):
        for names, size in table.items():
            for name in names.split():
                if type(whole.get(name)) is int:
                    small[name] = size if table is _EXACT else min(size, whole[name])
    heads = _first(whole, _HEADS)
    for name in _KEY_VALUE_HEADS:
        if type(whole.get(name)) is int:
            small[name] = _HEAD_COUNT if given.get(name, heads) == heads else 1
    _keep_unlike_layers(small, _first(whole, _LAYERS))
    _fit_rotary(small)
    return small


def _keep_unlike_layers(small: Values, count: object) -> None:
    """Of a setting per layer, the first, and the first that differs from it."""
    for key, value in small.items():
        if "layer" in key and isinstance(value, list) and _LAYER_COUNT < len(value) == count:
            small[key] = [value[0], next((each for each in value if each != value[0]), value[0])]


def _fit_rotary(small: Values) -> None:
    keys = [key for key in ("rope_scaling", "rope_parameters") if isinstance(small.get(key), dict)]
    small.update({key: dict(small[key]) for key in keys})
    rotated = _HEAD_SIZE
    for part in (small, *(small[key] for key in keys)):
        for name in ("partial_rotary_factor", "rotary_pct"):
            if share := part.get(name):
                rotated = max(2, int(_HEAD_SIZE * share) // 2 * 2)
                part[name] = rotated / _HEAD_SIZE
    for rope in (small[key] for key in keys):
        for name in {"short_factor", "long_factor"} & rope.keys():
            rope[name] = rope[name][: rotated // 2]
        if "mrope_section" in rope:
            rope["mrope_section"] = [rotated // 2 - 2, 1, 1]
