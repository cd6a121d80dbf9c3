"""Reading part of a saved tensor a little at a time, so that memory stays small."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_zero3.weights.base import Piece, Weights
from pytest_zero3.weights.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor

#: The most values handed out at once.
STRETCH = 1 << 20


def in_files(weights: Weights, key: str) -> list[Piece]:
    """Where the tensor lies in its files. There are no pieces if it can only be loaded whole."""
    return (weights.pieces(key) if weights.pieces else None) or []


def stretches(
    weights: Weights, key: str, start: int = 0, stop: int | None = None
) -> Iterator[tuple[int, Stored]]:
    """The values from ``start`` to ``stop`` of the flattened tensor, each stretch with its place.

    Those in files that were not read are left out.
    """
    stop = weights.specs[key].numel if stop is None else stop
    if start >= stop:
        return
    if not (pieces := in_files(weights, key)):
        whole = weights.load(key)
        pieces = [Piece(Stored.of(whole.dequantize() if whole.is_quantized else whole.to_dense()))]
    offset = 0
    for values, _ in pieces:
        end = min(stop, offset + len(values))
        for place in range(max(start, offset), offset if values.is_hollow else end, STRETCH):
            view = values[place - offset : min(end, place + STRETCH) - offset]
            yield place, view
            view.release()
        offset += len(values)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return Stored.of(a).has_bits_of(Stored.of(b))
