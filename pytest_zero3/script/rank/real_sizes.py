"""How large each parameter of a twin is in the real model."""

from __future__ import annotations

import contextlib
import copy
import math
import re
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

from pytest_zero3.tiny.constraints import Values
from pytest_zero3.tiny.denoisers import widened
from pytest_zero3.tiny.names import guess_type, inner_factor, width_in_name
from pytest_zero3.tiny.shrink import at_full_width
from pytest_zero3.tiny.sizes import WIDTHS
from pytest_zero3.unsharded import unsharded
from pytest_zero3.weights import partitions
from pytest_zero3.weights.names import without_wrappers
from pytest_zero3.weights.peft_names import rank_axis

#: What peft puts into the name of a parameter that it wraps or copies.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
#: The MLP of Mistral and Llama 3, for a Llama that stands in for an unknown model. With the first
#: Llama's, no LoRA matrix of rank 8 would be partitioned, and a save with no gather would pass.
_USUAL_INNER = 3.5

#: By model name, and by type for copies that have lost it: the real config and the small one.
_configs: dict[str, tuple[Values | None, Values]] = {}
#: By the same keys, the model's name, which suggests a stand-in's sizes.
_names: dict[str, str] = {}
#: The real config and the small one for each class of diffusers that has a twin.
_denoisers: dict[type, tuple[Values, Values]] = {}


class RealSizes(NamedTuple):
    #: The number of elements of each parameter, by its id.
    elements: dict[int, int]
    #: How many times wider the real model is. None where nothing in this one was shrunk.
    widening: float | None
    #: The first module in it that was shrunk.
    twin: Any


def remember(name: str, real: Values | None, small: Values) -> None:
    """Where the ``real`` config is unknown, its type's defaults are taken, at the name's size."""
    for key in (name, f"type:{small.get('model_type')}"):
        _configs.setdefault(key, (real, small))
        _names.setdefault(key, name)


def remember_denoiser(cls: type, real: Values, small: Values) -> None:
    _denoisers.setdefault(cls, (real, small))


def _is_denoiser(model: Any) -> bool:
    return bool(_denoisers) and isinstance(model, sys.modules["diffusers"].ModelMixin)


def _real_denoiser(model: Any, *, is_deep: bool = False) -> Any:
    """One that was made from the run's first, as a ControlNet is, has that one's sizes."""
    real, small = _denoisers.get(type(model)) or next(iter(_denoisers.values()))
    with unsharded(), sys.modules["torch"].device("meta"), contextlib.suppress(Exception):
        return model.from_config(widened(dict(model.config), real, small, is_deep=is_deep))
    return None


def has_small_model() -> bool:
    """Whether the script has asked for a model that got a twin or a stand-in."""
    return bool(_configs)


def has_real_config() -> bool:
    """Whether a model of this run is the twin of a real config, and so has its vocabulary."""
    return any(real for real, _ in _configs.values())


def real_widths() -> dict[int, int]:
    """By the width of each twin or stand-in, that of the real model, where its config is known."""
    pairs = (
        (_width(SimpleNamespace(**small)), _width(SimpleNamespace(**real)))
        for real, small in _configs.values()
        if real
    )
    return {small: real for small, real in pairs if small and real}


def _width(config: Any) -> int | None:
    parts = (config, getattr(config, "text_config", None))
    widths = (getattr(part, name, None) for part in parts for name in WIDTHS.split())
    return next((each for each in widths if isinstance(each, int)), None)


def _real_model(model: Any) -> Any:
    """The real model on the meta device, with the twin's layers. None if this is no twin."""
    library = sys.modules.get("transformers.modeling_utils")
    if not (library and isinstance(model, library.PreTrainedModel)):
        return _real_denoiser(model) if _is_denoiser(model) else None
    config = model.config
    key = next(filter(_configs.get, [str(config.name_or_path), f"type:{config.model_type}"]), None)
    return _on_meta(model, *_configs[key], _names[key]) if key else None


def _widened(values: Values, name: str) -> Values:
    """The same config with heads of the same size, and as many as fill the name's width."""
    if isinstance(text := values.get("text_config"), dict):
        return values | {"text_config": _widened(text, name)}
    own, heads = values.get("hidden_size"), values.get("num_attention_heads")
    is_guess = values.get("model_type") == "llama" and not guess_type(name, ["llama"])
    width = width_in_name(name) or (own if is_guess else None)
    if not (width and own and heads) or width * heads % own:
        return values
    names = "hidden_size", "num_attention_heads", "intermediate_size", "ffn_dim"
    scaled = {key: values[key] * width // own for key in names if values.get(key)}
    if factor := _USUAL_INNER if is_guess else inner_factor(name):
        scaled["intermediate_size"] = round(width * factor)
    if values.get("num_key_value_heads") == heads:
        scaled["num_key_value_heads"] = scaled["num_attention_heads"]
    return values | scaled


def _on_meta(model: Any, real: Values | None, layers: Values, name: str = "") -> Any:
    """A model of the same class, as wide as ``real`` and with the layers of the other config."""
    cls = type(model.config)
    with unsharded(), sys.modules["torch"].device("meta"):
        try:
            wide = at_full_width(real or _widened(cls().to_dict(), name), layers)
            if layers.get("model_type") != model.config.model_type:  # The text part of a model.
                wide = wide.get("text_config", wide)
            return type(model)(cls.from_dict(copy.deepcopy(wide)))
        except Exception:  # Whatever a model's own code raises. Its sizes are then the twin's.
            return None


def real_count(twin: Any, name: str) -> int | None:
    """The number of parameters in all layers of the real model, if its config is known."""
    real, _ = _configs.get(name, (None, None))
    model = _on_meta(twin, real, real) if real else None
    return None if model is None else sum(each.numel() for each in model.parameters())


def usual_count(twin: Any) -> int | None:
    """The same for the default model of its type."""
    with contextlib.suppress(Exception):  # Some configs have no defaults.
        if _is_denoiser(twin):
            return sum(each.numel() for each in _real_denoiser(twin, is_deep=True).parameters())
        usual = type(twin.config)().to_dict()
        return sum(each.numel() for each in _on_meta(twin, usual, usual).parameters())
    return None


def real_sizes(root: Any) -> RealSizes:
    elements = {id(each): math.prod(partitions.whole_shape(each)) for each in root.parameters()}
    widening, twin, pending = None, None, [root]
    while pending:
        module = pending.pop(0)
        if real := _real_model(module):
            factor = (_width(real.config) or 1) / (_width(module.config) or 1)
            elements |= _scaled(module, real, factor)
            if twin is None:
                widening, twin = factor, module
        else:
            pending += module.children()
    return RealSizes(elements, widening, twin)


def _scaled(twin: Any, real: Any, factor: float) -> dict[int, int]:
    shapes = {name: tuple(p.shape) for name, p in real.named_parameters(remove_duplicate=False)}
    named = {
        _WRAPPING.sub("", f".{without_wrappers(name)}")[1:]: each
        for name, each in twin.named_parameters(remove_duplicate=False)
    }
    width, elements = _width(twin.config), {}
    for name, each in twin.named_parameters():
        name = _WRAPPING.sub("", f".{without_wrappers(name)}")[1:]
        shape = shapes.get(name)
        if (
            shape is None
        ):  # An adapter's sides are those of the weight that it adapts, but its rank.
            sides = {width: round((width or 0) * factor)}
            owners = (f"{name.rsplit('.', cut)[0]}.weight" for cut in (2, 3))
            if owner := next((key for key in owners if key in shapes and key in named), None):
                sides |= zip(partitions.whole_shape(named[owner]), shapes[owner], strict=False)
            rank = rank_axis(name)
            own = enumerate(partitions.whole_shape(each))
            shape = tuple(side if axis == rank else sides.get(side, side) for axis, side in own)
        elements[id(each)] = math.prod(shape)
    return elements
