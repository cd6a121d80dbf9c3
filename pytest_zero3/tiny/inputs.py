"""Random inputs for a transformers model of any modality.

Models disagree on the shape of an image or a sound, and on how many tokens stand for it. So the
usual forms are tried on a whole copy of the model, where a failure disturbs no ZeRO hook.
"""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from pytest_zero3.errors import Zero3Error
from pytest_zero3.tiny.sizes import IMAGE, PATCH
from pytest_zero3.tiny.tokenizer import UNK
from pytest_zero3.unsharded import unsharded

Batch = dict[str, Any]
#: Makes the images or sounds for so many rows.
Media = Callable[[int], Batch]
#: Makes all the inputs of a model for so many rows.
Maker = Callable[[Any, int], Batch]

LENGTH = 7
_IMAGES = ("pixel_values", "flattened_patches", "image_patches")
_SOUNDS = ("input_features", "input_values")
#: The inputs that tell the markers from the text.
_MARKS = {"mm_token_type_ids", "token_type_ids", "image_embeds_position_mask"}
_TOKEN_COUNTS = (4, 16, 1, 2, 17, 8, 5, 3, 6, 7, *range(9, 16), *range(18, 81))
_COUNT_ERROR = re.compile(r"token|placeholder|shape mismatch|masked_scatter|Number of elements")
#: What some models need beside their text, made from its ids.
_BESIDE_TEXT: dict[str, Callable[[Any], Any]] = {
    "attention_mask": torch.ones_like,
    "qformer_input_ids": torch.clone,
    "image_attention_mask": lambda ids: torch.ones_like(ids)[..., None],
    "bbox": lambda ids: torch.rand(*ids.shape, 4),
}
_MOST_PARAMETERS = 50_000_000
_makers: dict[tuple[type, str], Maker] = {}


def batch_for(model: Any, rows: int) -> Batch:
    """The model's keyword arguments on the CPU, with labels if it has a head that takes them."""
    __tracebackhide__ = True
    if _takes(model).isdisjoint(_IMAGES + _SOUNDS):
        return _text(model, rows)
    if (kind := (type(model), repr(model.config))) not in _makers:
        with torch.random.fork_rng([]):
            _makers[kind] = _find_maker(model)
    return _makers[kind](model, rows)


def _takes(model: Any) -> set[str]:
    """The names of the model's inputs. A subclass may pass ``**kwargs`` on to its parent."""
    names: set[str] = set()
    for cls in type(model).__mro__:
        if "forward" in vars(cls):
            parameters = inspect.signature(vars(cls)["forward"]).parameters
            names.update(parameters)
            if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
                break
    return names if names & {"input_ids", *_IMAGES, *_SOUNDS} else names | {"input_ids", "labels"}


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these that a config has, or the config of its vision or audio part."""
    parts = [each for name, each in vars(config).items() if re.search("vision|audio|encoder", name)]
    found = (getattr(part, name, None) for name in names for part in (*parts, config))
    value = next((each for each in found if each is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def _text(model: Any, rows: int) -> Batch:
    config, takes = model.config, _takes(model)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    size = getattr(text, "vocab_size", None)
    batch: Batch = {}
    if size and ("input_ids" in takes or "decoder_input_ids" in takes):
        # Above the special tokens, as padding has no gradient, and below the markers for media.
        settings = vars(text) | vars(config)
        markers = [v for k, v in settings.items() if "token_i" in k and type(v) is int]
        has_media = takes.intersection(_IMAGES + _SOUNDS)
        top = min([size, *(each for each in markers if each > UNK + 1 and has_media)])
        ids = torch.randint(min(4, top - 1), top, (rows, LENGTH))
        batch = {"input_ids": ids} if "input_ids" in takes else {}
        batch |= {name: torch.zeros_like(ids) for name in takes & {"mm_token_type_ids"}}
        is_bare = model.base_model is model and not model.can_generate()
        if config.is_encoder_decoder and (is_bare or "labels" not in takes):
            batch["decoder_input_ids"] = ids
        if "labels" in takes and not is_bare:
            batch["labels"] = ids
    if type(model).__name__.endswith("Classification") and "Token" not in type(model).__name__:
        count = config.num_labels
        batch["labels"] = torch.rand(rows) if count == 1 else torch.arange(rows) % count
    elif type(model).__name__.endswith("CTC"):
        batch["labels"] = torch.randint(4, size or 5, (rows, 2))
    return batch


def _images(model: Any) -> Iterator[Media]:
    config, takes = model.config, _takes(model)
    patch = _setting(config, "patch_size", default=PATCH)
    side = _setting(config, "image_size", default=max(IMAGE, 4 * patch))
    channels = _setting(config, "num_channels", "in_channels", default=3)
    frames, across = (
        _setting(config, "temporal_patch_size", "patch_temporal", default=1),
        side // patch,
    )

    def form(*shape: int, joined: bool = False, **more: Any) -> Media:
        def make(rows: int) -> Batch:
            pixels = torch.randn(rows, *shape)
            others = {k: torch.tensor([v] * rows) for k, v in more.items() if k in takes}
            name = next(name for name in _IMAGES if name in takes)
            return {name: pixels.flatten(0, 1) if joined else pixels, **others}

        return make

    flat = channels * patch * patch
    grid: Batch = {"image_grid_thw": [1, 4, 4], "grid_thws": [1, 4, 4], "image_merge_sizes": 2}
    if takes & grid.keys():
        yield form(16, flat * frames, joined=True, **grid)
        yield form(16, channels, patch, patch, joined=True, **grid)
        yield form(16, flat, joined=True, **grid)
    places = [[x, y] for y in range(6) for x in range(6)]
    if "image_position_ids" in takes:
        yield form(36, flat, image_position_ids=places)
        yield form(36, 9 * flat, image_position_ids=places)
    yield form(channels, side, side)
    yield form(channels, side, side, image_sizes=[side, side])
    for tiles in (1, 2):
        yield form(tiles, channels, side, side, image_sizes=[side, side])
    if "aspect_ratio_ids" in takes:
        tiles = _setting(config, "max_num_tiles")
        ratios: Batch = {"aspect_ratio_ids": [1], "aspect_ratio_mask": [[1] * tiles]}
        yield form(1, tiles, channels, side, side, **ratios)
    if "flattened_patches" in takes:  # Each starts with its row and column.
        width = _setting(config, "patch_embed_hidden_size")
        yield lambda rows: {"flattened_patches": torch.rand(rows, 4, 2 + width)}
    mask = [1] * across**2
    yield form(across**2, flat, spatial_shapes=[across, across], pixel_attention_mask=mask)
    yield form(channels, 64, 64)


def _sounds(model: Any) -> Iterator[Media]:
    config, takes = model.config, _takes(model)
    if "input_values" in takes:
        yield lambda rows: {"input_values": torch.randn(rows, 4000)}
    bins = _setting(config, "num_mel_bins", "feature_size", "input_dim", default=80)
    frames = 2 * _setting(config, "max_source_positions", default=16)
    name = "input_features" if "input_features" in takes else "input_values"
    masks = takes & {"feature_attention_mask", "input_features_mask"}

    def form(*shape: int) -> Media:
        return lambda rows: {
            name: torch.randn(rows, *shape),
            **{mask: torch.ones(rows, frames, dtype=torch.long) for mask in masks},
        }

    yield form(bins, frames)
    yield form(frames, bins)
    if length := getattr(config, "max_length", None):
        yield form(length, bins)


def _with_media(media: Media, marker: int | None, count: int, model: Any, rows: int) -> Batch:
    """Text and media, with ``count`` markers in the text where the media go."""
    takes, batch = _takes(model), _text(model, rows)
    if (ids := batch.get("input_ids")) is None:
        return batch | media(rows)
    if marker is not None:
        ids = torch.cat([ids[:, :1], torch.full((rows, count), marker), ids[:, 1:]], dim=1)
        batch |= {"input_ids": ids, **{name: (ids == marker).long() for name in takes & _MARKS}}
        if "labels" in batch and not model.config.is_encoder_decoder:
            batch["labels"] = ids.masked_fill(ids == marker, -100)
    beside = {name: fill(ids) for name, fill in _BESIDE_TEXT.items() if name in takes}
    return batch | beside | media(rows)


def _find_maker(model: Any) -> Maker:
    __tracebackhide__ = True
    takes = _takes(model)
    with unsharded():
        with torch.device("meta"):
            size = type(model)(model.config).num_parameters()
        found: Maker | str = f"it is too large to try inputs on, at {size:,} parameters"
        if size < _MOST_PARAMETERS:
            found = _try_forms(type(model)(model.config).float().eval())
    if not isinstance(found, str):
        return found
    if "input_ids" not in takes:
        raise Zero3Error(
            f"zero_world.train found no input that a {type(model).__name__} takes ({found}); "
            "pass loss=lambda engine: engine(**YOUR_BATCH).loss"
        )
    warnings.warn(
        f"zero_world.train feeds this {type(model).__name__} text alone, as no usual form of image "
        f"or sound fits it ({found}); pass loss= to train the rest",
        stacklevel=2,
    )
    return _text


def _try_forms(model: Any) -> Maker | str:
    """The first form of input that the model takes, or what was wrong with the likeliest one."""
    takes, problems = _takes(model), []
    for kind, names, forms in (("image", _IMAGES, _images), ("audio", _SOUNDS, _sounds)):
        settings = (f"{kind}_token_id", f"{kind}_token_index", "video_token_index")
        marker = _setting(model.config, *settings) if "input_ids" in takes else None
        if marker is None and "image_embeds_position_mask" in takes:
            marker = UNK  # The mask alone says where the image goes.
        for media in forms(model) if takes.intersection(names) else ():
            for count in _TOKEN_COUNTS if marker is not None else (0,):
                maker = partial(_with_media, media, marker, count)
                if (problem := _failure(model, maker)) is None:
                    return maker
                problems.append(problem)
                if not _COUNT_ERROR.search(problem):
                    break
    return problems[0]


def _failure(model: Any, maker: Maker) -> str | None:
    try:
        with torch.no_grad():
            model(**maker(model, 2))
    except Exception as error:  # An input of the wrong form may raise anything.
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return None
