"""Reading part of a saved tensor a little at a time, so that memory stays small."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_zero3.weights.base import Piece, Weights
from pytest_zero3.weights.formats.mapped import release

if TYPE_CHECKING:
    from torch import Tensor

#: The most values handed out at once.
STRETCH = 1 << 20


def in_files(weights: Weights, key: str) -> list[Piece]:
    """Where the tensor lies in its files. There are no pieces if it can only be loaded whole."""
    return (weights.pieces(key) if weights.pieces else None) or []


def stretches(
    weights: Weights, key: str, start: int = 0, stop: int | None = None
) -> Iterator[tuple[int, Tensor]]:
    """The values from ``start`` to ``stop`` of the flattened tensor, each stretch with its place.

    Those in files that were not read are left out.
    """
    stop = weights.specs[key].numel if stop is None else stop
    if start >= stop:
        return
    if not (pieces := in_files(weights, key)):
        whole = weights.load(key)
        pieces = [
            Piece((whole.dequantize() if whole.is_quantized else whole.to_dense()).reshape(-1))
        ]
    offset = 0
    for piece in pieces:
        end = min(stop, offset + len(piece.values))
        for place in range(max(start, offset), offset if piece.values.is_meta else end, STRETCH):
            view = piece.values[place - offset : min(end, place + STRETCH) - offset]
            yield place, view
            if piece.is_mapped:
                release(view)
        offset += len(piece.values)


def as_bytes(values: Tensor) -> Tensor:
    """A flat tensor's bytes, without a copy if it is contiguous."""
    import torch

    return values.reshape(-1).contiguous().view(torch.uint8)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two flat tensors of one dtype hold the same bytes. NaN is then equal to itself."""
    import numpy

    left, right = as_bytes(a).numpy(), as_bytes(b).numpy()
    if len(left) == len(right) and not len(left) % 8:  # Long words compare faster.
        left, right = left.view("u8"), right.view("u8")
    return bool(numpy.array_equal(left, right))
