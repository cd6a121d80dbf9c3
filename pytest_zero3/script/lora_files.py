"""What diffusers' file of LoRA weights should hold: the adapters of a pipeline's live models."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_zero3.script.moments import LiveModel
from pytest_zero3.weights.base import Weights

NAME = "pytorch_lora_weights."
#: As diffusers names the two matrices in a UNet and in a text encoder.
_HALF = re.compile(r"\.lora(?:_linear_layer)?\.(down|up)(?=\.weight$)")


class LiveTensor(NamedTuple):
    model: LiveModel
    #: Its adapter's weights, its key among them, and its key in the model.
    weights: Weights
    key: str
    source: str
    is_known: bool


def _as_in_peft(key: str) -> str:
    named = _HALF.sub(lambda half: ".lora_A" if half[1] == "down" else ".lora_B", key)
    return named.removeprefix("base_model.model.")


def _adapters(model: LiveModel) -> Iterator[dict[str, LiveTensor]]:
    for name, keys in model.manifest.adapters.items():
        if found := model.adapter(name):
            weights, known = found
            yield {
                _as_in_peft(key): LiveTensor(
                    model, weights, key, keys.sources.get(key, key), key in known
                )
                for key in weights
            }


def live_tensors(saved: Weights, models: Sequence[LiveModel]) -> dict[str, LiveTensor]:
    """By the file's keys, each of which begins with the pipeline's name for a model.

    It is empty where one of those models is not live.
    """
    left = [each for model in models for each in _adapters(model)]
    found: dict[str, LiveTensor] = {}
    for part in sorted({key.partition(".")[0] for key in saved}):
        own = (key for key in saved if key.startswith(f"{part}."))
        names = {_as_in_peft(key.removeprefix(f"{part}.")): key for key in own}
        fitting = (n for n, each in enumerate(left) if 2 * len(names.keys() & each) > len(names))
        if (place := next(fitting, None)) is None:
            return {}
        found |= {names.get(key, f"{part}.{key}"): each for key, each in left.pop(place).items()}
    return found
