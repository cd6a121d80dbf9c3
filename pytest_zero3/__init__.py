"""Test, on real torchrun worlds, that what DeepSpeed ZeRO saved is whole.

Every pytest run imports this package, so the public names load on first use.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_zero3.weights import (
        assert_full_shapes,
        assert_same_weights,
        count_parameters,
        snapshot,
    )

__version__ = "0.1.0"

__all__ = ["assert_full_shapes", "assert_same_weights", "count_parameters", "snapshot"]

_HOMES = {
    "assert_full_shapes": "weights",
    "assert_same_weights": "weights",
    "count_parameters": "weights",
    "snapshot": "weights",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
