"""Sizes a tiny run's buckets and other limits, so that a twin fills them as the real model does."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from pytest_zero3.script.rank import configs, shards
from pytest_zero3.script.rank.journal import note
from pytest_zero3.script.rank.real_sizes import real_sizes, real_widths, usual_count
from pytest_zero3.weights import partitions

_REDUCE, _GATHER = "reduce_bucket_size", "allgather_bucket_size"
#: DeepSpeed's default for both, which it would allocate in full.
_USUAL = 500_000_000
_LIVE, _REUSE = "stage3_max_live_parameters", "stage3_max_reuse_distance"
#: The default for those two, for sub_group_size and for max_in_cpu.
_USUAL_TOTAL = 1_000_000_000
_PREFETCH = "stage3_prefetch_bucket_size"
_ROOMY = 1_000_000


def fit(zero: configs.Config, model: Any) -> None:
    """``zero`` is the config's ``zero_optimization``."""
    elements, widening, twin = real_sizes(model)
    if widening and _PREFETCH in configs.filled_in:
        _keep_fraction(zero, widening)
    keep_own_fraction(zero)
    sizes = _sizes((each for each in model.parameters() if each.requires_grad), elements)
    # A bucket that holds the whole model behaves as any larger one does.
    most = max(_ROOMY, 2 * sum(tiny for _, tiny in sizes))
    given = {key: _size(zero.get(key)) for key in (_REDUCE, _GATHER)}
    if widening and zero.get("stage") == 3:
        _scale_totals(zero, model, elements, _depth(twin, elements))
        _scale_live(zero, model, elements)
    if widening and sizes and given[_REDUCE]:
        is_of_width = _REDUCE in configs.filled_in
        real = round(given[_REDUCE] * widening**2) if is_of_width else given[_REDUCE]
        zero[_REDUCE] = min(scaled(real, sizes), most)
        note(f"{_REDUCE} is scaled from {real:,}, so that gradients fill it as in the real model")
        del given[_REDUCE]
    for key in (key for key, size in given.items() if size > most):
        zero[key] = most
        note(f"communication buckets of at most {most:,} elements, to spare memory")


def _sizes(parameters: Iterable[Any], elements: dict[int, int]) -> list[tuple[int, int]]:
    """The real and the tiny size of each."""
    return [(elements[id(each)], math.prod(partitions.whole_shape(each))) for each in parameters]


def _depth(twin: Any, elements: dict[int, int]) -> float:
    """How many times more parameters the real model has than a twin of its full width."""
    name = str(getattr(twin.config, "name_or_path", None))
    count = shards.real_count(twin, name) or usual_count(twin) or 0
    return max(1, count / (sum(elements[id(each)] for each in twin.parameters()) or 1))


def _scale_totals(zero: configs.Config, model: Any, elements: dict[int, int], depth: float) -> None:
    """Stage 3 limits the elements of a sub-group, and of what it keeps gathered or off NVMe."""
    offload = configs.section(zero, "offload_param")
    trained = [each for each in model.parameters() if each.requires_grad]
    limits = [(zero, _REUSE, list(model.parameters())), (zero, "sub_group_size", trained)]
    if offload.get("device") == "nvme":
        limits.append((offload, "max_in_cpu", trained))
    changed = []
    for section, key, counted in limits:
        real = depth * sum(elements[id(each)] for each in counted)
        tiny = sum(math.prod(partitions.whole_shape(each)) for each in counted)
        limit = section.get(key, _USUAL_TOTAL)
        has_alias = key.removeprefix("stage3_") in section.keys() - {key}
        if isinstance(limit, int | float) and 0 < limit < real and not has_alias:
            section[key] = math.ceil(limit * tiny / real)
            changed.append(key)
    if changed:
        note(f"scaled to the same share of the model as in the real run: {', '.join(changed)}")


def _scale_live(zero: configs.Config, model: Any, elements: dict[int, int]) -> None:
    """A limit that one matrix fills stops all prefetching.

    Any other stays. As a share of a twin it would do the same, and show bugs of no real run.
    """
    inner = sorted(_sizes(model.parameters(), elements))[:-2]  # Less the embeddings and the head.
    if inner and 0 < (limit := _size(zero.get(_LIVE, _USUAL_TOTAL))) < inner[-1][0]:
        zero[_LIVE] = scaled(limit, inner)
        note(f"{_LIVE} is scaled from {limit:,}, which a matrix of the real model fills")


def keep_own_fraction(zero: configs.Config) -> None:
    """Many scripts work the prefetch bucket out as Trainer does, from the config that they get."""
    for small, real in real_widths().items():
        if zero.get(_PREFETCH) == 0.9 * small * small:
            _keep_fraction(zero, real / small)


def _keep_fraction(zero: configs.Config, widening: float) -> None:
    """Older Trainers fill in 0.9 times the width squared, which for a twin is a whole number."""
    size = zero.get(_PREFETCH)
    if isinstance(size, float) and (real := round(size * widening**2, 1)) % 1:
        zero[_PREFETCH] = real
        note(f"{_PREFETCH} is {real:,}, as it works out for the real model")


def _size(value: object) -> int:
    return int(value) if isinstance(value, int | float) else _USUAL


def scaled(bucket: int, sizes: list[tuple[int, int]]) -> int:
    """``sizes`` has the real and the tiny size of each gradient.

    One that is larger than the bucket takes another path through DeepSpeed. So does one that just
    fills it, as an attention matrix does under "auto". That counts first, if any still overflows.
    """
    too_large = [tiny for real, tiny in sizes if real > bucket]
    exact = max((tiny for real, tiny in sizes if real == bucket), default=0)
    if exact and exact < max(too_large, default=math.inf):
        return exact
    if too_large:
        return max(min(too_large) - 1, 1)
    largest_real, largest_tiny = map(max, zip(*sizes, strict=True))
    return int(bucket * largest_tiny // max(largest_real, 1))
