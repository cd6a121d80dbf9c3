"""Faults that show in the values without a reference: NaN, zeros and an idle adapter."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from pytest_zero3.weights.base import FLOATS, Weights
from pytest_zero3.weights.checks.structure import quantized_keys
from pytest_zero3.weights.checks.zeros import ZeroStretches
from pytest_zero3.weights.findings import Finding, Tally, finding
from pytest_zero3.weights.formats.archives import failed_checksum
from pytest_zero3.weights.peft_names import LORA_HALF, is_ia3, saved_name

if TYPE_CHECKING:
    from torch import Tensor

Progress = Callable[[list[str]], Iterable[str]]
"""Takes the keys of a pass over the values and yields them, so that it can show progress."""

CHUNK = 1 << 20
# Attention masks and the bounds of quantization observers are infinite on purpose.
_MAY_BE_INFINITE = re.compile(r"(mask\w*|masked_bias|min_val|max_val)$")


def dense(tensor: Tensor) -> Tensor:
    """The tensor as plain numbers, if it is sparse or of one of torch's quantized types."""
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Split a tensor into flat pieces, so that temporaries stay small however large it is."""
    yield from tensor.reshape(-1).split(CHUNK)


def check_values(weights: Weights, progress: Progress, *, is_compared: bool) -> list[Finding]:
    """Where a reference has vouched for the values, zeros are not questioned."""
    tally, zeros = Tally(), ZeroStretches()
    packed = quantized_keys(weights)
    layers: dict[str, bool] = {}
    inert = []
    for key in progress([key for key, spec in weights.specs.items() if spec.numel]):
        dtype = weights.specs[key].dtype
        # 4-bit weights can be stored as floats, in which any bit pattern is fair.
        if "float" not in dtype or (key in packed and not dtype.startswith("float8")):
            continue
        tensor = dense(weights[key])
        nans = infinities = 0
        for chunk in chunks(tensor):
            chunk = chunk.float() if chunk.itemsize == 1 else chunk
            if not chunk.isfinite().all():
                nans += int(chunk.isnan().sum())
                infinities += 0 if _MAY_BE_INFINITE.search(key) else int(chunk.isinf().sum())
        if nans or infinities:
            found = f"{nans:,} NaN and {infinities:,} infinite among {tensor.numel():,} values"
            tally.add("non-finite", key, found=found)
        if not is_compared and dtype in FLOATS:
            zeros.add(key, tuple(tensor.shape), chunks(tensor))
        name = saved_name(key)
        if match := LORA_HALF.fullmatch(name):
            layer, idle = match["layer"], not tensor.any()
        elif is_ia3(name):
            layer, idle = name, bool((tensor == 1).all())
        else:
            continue
        layers[layer] = layers.get(layer, False) or idle
        if idle:
            inert.append(key)
    findings = _checksums(weights) + tally.findings() + zeros.findings()
    if layers and all(layers.values()):
        message = "the adapter's layers change nothing: they are as initialised"
        findings.append(finding("inert-adapter", message, keys=inert))
    return findings


def _checksums(weights: Weights) -> list[Finding]:
    return [
        finding("damaged-file", path=path, found=f"a failed checksum in {entry}")
        for path in weights.torch_files
        if (entry := failed_checksum(path))
    ]
