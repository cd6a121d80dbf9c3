"""Has a twin loaded from shards, and saved in them, wherever the real model would be."""

from __future__ import annotations

import inspect
import json
import math
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.rank import real_sizes, stand_ins
from pytest_zero3.script.rank.journal import note
from pytest_zero3.tiny.names import count_in_name
from pytest_zero3.weights import partitions

#: Models were published in shards of about this size, up to transformers 5.
_PUBLISHED_SHARD = 5 * 10**9
_MOST_SHARDS = 7


def install() -> None:
    patching.wrap("real-shards")(_save)


def real_count(model: Any, name: str) -> int | None:
    """The parameters in all layers of the real model, by its config or its name."""
    if name in stand_ins.folders:
        return count_in_name(Path(name).name)
    return real_sizes.real_count(model, name)


def count_published(twin: Any, name: str) -> int:
    """In how many files to write a twin. The real weights are taken to have 16 bits."""
    return min(math.ceil(2 * (real_count(twin, name) or 1) / _PUBLISHED_SHARD), _MOST_SHARDS)


def publish(tensors: dict[str, Any], folder: Path, count: int, stem: str = "model") -> None:
    """Write tensors as a Hub has them. As in real shards, the cuts fall inside layers."""
    from safetensors.torch import save_file

    count = min(count, len(tensors))
    names = [f"{stem}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    names = names if count > 1 else [f"{stem}.safetensors"]
    places = {key: names[n * count // len(tensors)] for n, key in enumerate(tensors)}
    for name in names:
        part = {key: tensors[key] for key in tensors if places[key] == name}
        save_file(part, str(folder / name), {"format": "pt"})
    if count > 1:
        size = sum(each.numel() * each.element_size() for each in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _save(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    from transformers.utils.hub import convert_file_size_to_int

    is_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if is_adapter or not (real := real_count(model, str(model.config.name_or_path))):
        return wrapped(*args, **kwargs)
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    call.apply_defaults()
    state = call.arguments["state_dict"]
    values = (model.state_dict() if state is None else state).values()
    tensors = [each for each in values if hasattr(each, "numel")]
    saved = sum(each.numel() for each in tensors)
    whole = sum(math.prod(partitions.whole_shape(each)) for each in model.parameters())
    if saved < whole:  # A part of the model, or its placeholders, may well fit into one file.
        return wrapped(*args, **kwargs)
    sizes = [each.numel() * each.element_size() for each in tensors]
    limit = call.arguments["max_shard_size"]
    count = math.ceil(real * sum(sizes) / saved / convert_file_size_to_int(limit))
    if count > 1:
        # No real tensor is larger than a shard, and old releases write an empty file before one.
        call.arguments["max_shard_size"] = max(sum(sizes) // count, *sizes)
        note(f"the model is saved in shards, as the real one is over max_shard_size={limit!r}")
    return wrapped(*call.args, **call.kwargs)
