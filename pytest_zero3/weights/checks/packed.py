"""Quantized weights. A packed weight is excused its name and shape, and nothing else is."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_zero3.weights.base import FLOATS, Spec
from pytest_zero3.weights.checks.shapes import mismatch
from pytest_zero3.weights.findings import Finding, Tally
from pytest_zero3.weights.loading.architecture import Architecture

_SECTIONS = ("quantization_config", "quantization", "compression_config")
_BITS = re.compile(r"bits|num_bits|nbits|w_bit")


@dataclass
class Unpacked:
    #: The saved tensors, with those of each packed weight replaced by the weight itself.
    specs: Mapping[str, Spec]
    #: The keys of the weights that were packed.
    packed: frozenset[str] = frozenset()
    findings: list[Finding] = field(default_factory=list)


def unpack(
    saved: Mapping[str, Spec], config: Mapping[str, Any], architecture: Architecture
) -> Unpacked:
    settings = _settings(config)
    if settings is None:
        return Unpacked(saved)
    prefix = f"{architecture.model.base_model_prefix}."
    due = architecture.on_disk | architecture.shapes
    due = {key.removeprefix(prefix): shape for key, shape in due.items()} | due
    parts: dict[str, list[str]] = {}
    for key in saved:
        names = [key] if key in due else _weights_behind(key)
        if weight := next((name for name in names if len(due.get(name, ())) > 1), None):
            parts.setdefault(weight, []).append(key)
    parts = {w: keys for w, keys in parts.items() if _is_packed(w, keys, saved, due[w])}

    tally, bits = Tally(), _fewest_bits(settings)
    lacking = _lacking(parts, saved)
    for weight, keys in parts.items():
        for key in lacking.get(weight, ()):
            tally.add("missing-keys", key, "quantized weights lack tensors that the others have")
        if weight not in lacking:
            _check_size(tally, {key: saved[key] for key in keys}, weight, due[weight], bits)
    gone = {key for keys in parts.values() for key in keys}
    specs = {key: spec for key, spec in saved.items() if key not in gone}
    specs.update({weight: Spec(due[weight], "float32") for weight in parts})
    return Unpacked(specs, frozenset(parts), tally.findings())


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    inner = [each for each in config.values() if isinstance(each, dict)]
    sections = (each.get(name) for each in [config, *inner] for name in _SECTIONS)
    return next((each for each in sections if each and isinstance(each, dict)), None)


def _weights_behind(key: str) -> Iterator[str]:
    """The weights that a key may be part of: ``w.qweight``, ``w.weight.absmax``, ``w_blocks``."""
    for cut in reversed([match.start() for match in re.finditer("[._]", key)][-8:]):
        if not key.endswith(".bias"):
            yield key[:cut]
            if key[cut] == ".":
                yield f"{key[:cut]}.weight"


def _is_packed(
    weight: str, keys: list[str], saved: Mapping[str, Spec], shape: tuple[int, ...]
) -> bool:
    # bitsandbytes can store its bytes as floats, and then its state is the only sign.
    is_plain = weight in saved and saved[weight].dtype in FLOATS
    if is_plain and saved[weight].shape == shape:
        return False
    return any(saved[key].dtype not in FLOATS for key in keys)


def _fewest_bits(settings: Mapping[str, Any]) -> float:
    """The fewest bits that a weight may take, or 0 if the settings do not say."""
    if settings.get("sparsity_config") or "24" in str(settings.get("format")):
        return 0
    stated = [4.0] if settings.get("load_in_4bit") or "fp4" in str(settings) else []
    pending = [settings]
    for section in pending:
        pending += [each for each in section.values() if isinstance(each, dict)]
        numbers = {k: v for k, v in section.items() if isinstance(v, int | float)}
        stated += [value for name, value in numbers.items() if _BITS.fullmatch(name)]
    return min(stated, default=0)


def _check_size(
    tally: Tally, held: Mapping[str, Spec], weight: str, shape: tuple[int, ...], bits: float
) -> None:
    if empty := [key for key, spec in held.items() if spec.shape == (0,) and "idx" not in key]:
        for key in empty:
            tally.add("empty-tensors", key, found=held[key].dims)
        return
    own = held.get(weight)
    key = max(held, key=lambda key: held[key].bits)
    is_one_per_byte = own and (own.dtype.startswith("float8") or (own.dtype == "int8" and not bits))
    if own and is_one_per_byte:
        # FP8 keeps its shape, save for the padding or the halved rows of 4-bit values in int8.
        fits = own.shape == shape or (own.dtype == "int8" and own.shape[:-1] == shape[:-1])
        if not fits:
            code = mismatch(own, shape) or "config-mismatch"
            tally.add(code, weight, expected=f"{list(shape)} by config.json", found=own.dims)
    elif held[key].bits < math.prod(shape) * bits:
        said = f"{list(shape)} packed in {bits:g} bits each, by config.json"
        tally.add("partial-tensors", key, expected=said, found=held[key].dims)


def _lacking(parts: Mapping[str, list[str]], saved: Mapping[str, Spec]) -> dict[str, list[str]]:
    """For each weight, the scales or the payload that it lacks and those packed like it have."""
    stems = {weight: weight.removesuffix(".weight") for weight in parts}
    kits = {w: frozenset(key.removeprefix(stems[w]) for key in keys) for w, keys in parts.items()}
    usual, count = (Counter(kits.values()).most_common(1) or [(frozenset(), 0)])[0]
    lacking = {}
    for weight, kit in kits.items():
        is_bare = kit == {".weight"} and saved[weight].dtype not in FLOATS
        if kit < usual and (is_bare or count >= 0.75 * len(kits)):
            lacking[weight] = [stems[weight] + ending for ending in sorted(usual - kit)]
    return lacking
