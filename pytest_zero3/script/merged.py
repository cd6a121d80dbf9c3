"""A live model with adapters, as the plain model that a script exports from it."""

from __future__ import annotations

import re
from typing import NamedTuple

from pytest_zero3.script.moments import renamed
from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.manifest import Manifest
from pytest_zero3.weights.names import without_wrappers
from pytest_zero3.weights.peft_names import looks_like_lora

#: What peft puts around the names of the base model's tensors.
_OF_PEFT = re.compile(r"^base_model\.model\.|\.(base_layer|original_module)(?=\.)")
_CONTAINER = re.compile(r"\.(lora_|ia3_|modules_to_save\.).*")


class PlainModel(NamedTuple):
    weights: Weights
    #: The live key for each of its keys.
    sources: dict[str, str]
    #: The keys that merging an adapter changes. A script may have merged it, in its own way.
    adapted: frozenset[str]


def _plain(key: str) -> str:
    return _OF_PEFT.sub("", without_wrappers(key))


def as_plain(live: Weights, manifest: Manifest, saved: Weights) -> PlainModel | None:
    """None unless ``saved`` has an adapted layer under its plain name, and nothing of peft's."""
    own = {key for each in manifest.adapters.values() for key in each.own}
    own.update(filter(_CONTAINER.search, live))
    if any(_OF_PEFT.search(key) or looks_like_lora(key) for key in saved):
        return None
    layers = {_CONTAINER.sub("", _plain(key)) for key in own}
    sources = {_plain(key): key for key in live if key not in own}
    adapted = {
        name
        for name, key in sources.items()
        if ".base_layer." in key or ".original_module." in key or name.rpartition(".")[0] in layers
    }
    # A script with LoRA layers of its own keeps their keys, and merges into the live weights.
    if all(name == without_wrappers(sources[name]) for name in adapted.intersection(saved)):
        return None
    weights = renamed(live, sources)
    adapted.update(name for key in [*adapted] for name in weights.ties.get(key, ()))
    weights.per_rank = {**(weights.per_rank or {}), **dict.fromkeys(adapted)}
    return PlainModel(weights, sources, frozenset(adapted))
