"""The config of one of diffusers' models, cut down to that of a twin."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pytest_zero3.tiny.constraints import Values
from pytest_zero3.tiny.sizes import LAYER_COUNT

#: Of images, in pixels. The usual autoencoders make latents of an eighth of it.
SIDE = 64
_CHANNELS, _GROUPS = 16, 8
#: The numbers that SDXL embeds beside the pooled text: two sizes and a corner.
_TIME_IDS = 6

_OF_TEXT = re.compile(
    r"(joint_attention|pooled_projection|text_embed|cap_feat|text)_dim|caption_channels"
)
_DEPTH = re.compile(r"(n|num)_(\w+_)?layers|.*layers_per_block|num_res_blocks")
_HEADS = re.compile(r"(n|num)_(\w+_)?heads")


def shrink_denoiser(real: Values, text_width: int, joined: Mapping[str, int]) -> Values:
    """It keeps the channels of its latents, and the size of a head, which rotary axes add up to.

    It takes text of ``text_width``, times the number that ``joined`` has for a setting.
    """
    is_convolutional = any(name.endswith(("block_out_channels", "base_dim")) for name in real)
    small = real | (_of_convolutions(real) if is_convolutional else _of_one_head(real))
    for name, value in real.items():
        is_text = _OF_TEXT.fullmatch(name) or (is_convolutional and name == "cross_attention_dim")
        if value and is_text:
            small[name] = text_width * joined.get(name, 1)
        elif _DEPTH.fullmatch(name):
            small[name] = _at_most(value, 1 if is_convolutional else LAYER_COUNT)
    if real.get("addition_embed_type") == "text_time":
        small["addition_time_embed_dim"] = _GROUPS
        small["projection_class_embeddings_input_dim"] = text_width + _TIME_IDS * _GROUPS
    return small


def _at_most(value: Any, most: int) -> Any:
    if isinstance(value, list | tuple):
        return [_at_most(each, most) for each in value]
    return min(value, most) if type(value) is int else value


def _of_convolutions(real: Values) -> Values:
    most = {"base_dim": _CHANNELS, "norm_num_groups": _GROUPS}
    # A deep-compression autoencoder folds pixels into channels, and needs more of them.
    channels = 2 * _CHANNELS if "encoder_block_out_channels" in real else _CHANNELS
    most |= {name: channels for name in real if name.endswith("block_out_channels")}
    if "cross_attention_dim" in real:  # A UNet, which calls its number of heads their size.
        most |= {"attention_head_dim": 2, "num_attention_heads": 2, "sample_size": SIDE // 8}
    return {name: _at_most(real[name], most[name]) for name in most.keys() & real.keys()}


def _of_one_head(real: Values) -> Values:
    heads = real.get("num_attention_heads") or real.get("n_heads") or 1
    width = real.get("hidden_size") or real.get("dim") or heads * real.get("attention_head_dim", 0)
    if not width:
        return {}
    head = width // heads
    small = {name: head for name, value in real.items() if value == width and "sample" not in name}
    small |= {name: 1 for name, value in real.items() if value and _HEADS.fullmatch(name)}
    inner = {"cross_attention_head_dim": head, "ffn_dim": 2 * head}
    return small | {name: inner[name] for name in inner.keys() & real.keys()}


def widened(config: Values, real: Values, small: Values, *, is_deep: bool) -> Values:
    """``config`` with the real sizes in place of the small ones, and if deep the real layers."""
    shrunk = (n for n in config.keys() & small.keys() if is_deep or not _DEPTH.fullmatch(n))
    return config | {name: real[name] for name in shrunk if _is_same(config[name], small[name])}


def _is_same(one: Any, other: Any) -> bool:
    return bool(list(one) == list(other) if isinstance(one, tuple) and other else one == other)
