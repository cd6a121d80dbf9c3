"""Telling a placeholder or one rank's partition from a shape that is merely another."""

from __future__ import annotations

from pytest_zero3.weights.base import Spec


def mismatch(found: Spec, expected: tuple[int, ...]) -> str | None:
    """The code for a shape that is a placeholder or a partition of the expected one, else None."""
    whole = Spec(expected, found.dtype)
    if found.shape == (0,):
        return "empty-tensors"
    if len(found.shape) == 1 and len(expected) > 1 and found.numel >= whole.numel:
        return "partial-tensors" if found.numel < 2 * whole.numel else None
    if len(found.shape) == 1:
        return "partial-tensors" if _is_share(found.numel, whole.numel) else None
    if len(found.shape) == len(expected) > 1 and found.shape[1:] == expected[1:]:
        return "partial-tensors" if _is_share(found.shape[0], expected[0]) else None
    return None


def _is_share(part: int, whole: int) -> bool:
    """Whether one rank's partition would have this size, at some world size."""
    if not 0 < part < whole:
        return False
    sizes = {max(2, whole // part), -(-whole // part)}
    return any(part in (whole // size, -(-whole // size)) for size in sizes)
