"""Test, on real torchrun worlds, that what DeepSpeed ZeRO saved is whole.

Every pytest run imports this package, so the public names load on first use.

Hosts import it before they start pytest, which would warn of that but for PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_zero3.errors import Zero3Error
    from pytest_zero3.guard import verify_save
    from pytest_zero3.known_bugs import KnownBug
    from pytest_zero3.parity import MicroBatch, Parity, ParityError, Training
    from pytest_zero3.plugin.launching import ZeroLaunch
    from pytest_zero3.script.result import LaunchResult, RankResult
    from pytest_zero3.script.saved import SavedWeights
    from pytest_zero3.weights import (
        Finding,
        Snapshot,
        WeightsError,
        assert_full_shapes,
        assert_same_weights,
        check_weights,
        count_parameters,
        read_weights,
        snapshot,
    )
    from pytest_zero3.zero_world import ZeroWorld

__version__ = "0.1.0"

__all__ = [
    "Finding",
    "KnownBug",
    "LaunchResult",
    "MicroBatch",
    "Parity",
    "ParityError",
    "RankResult",
    "SavedWeights",
    "Snapshot",
    "Training",
    "WeightsError",
    "Zero3Error",
    "ZeroLaunch",
    "ZeroWorld",
    "assert_full_shapes",
    "assert_same_weights",
    "check_weights",
    "count_parameters",
    "read_weights",
    "snapshot",
    "verify_save",
]

#: The module of each name that is not from ``weights``.
_HOMES = {
    "KnownBug": "known_bugs",
    "LaunchResult": "script.result",
    "MicroBatch": "parity",
    "Parity": "parity",
    "ParityError": "parity",
    "RankResult": "script.result",
    "SavedWeights": "script.saved",
    "Training": "parity",
    "Zero3Error": "errors",
    "ZeroLaunch": "plugin.launching",
    "ZeroWorld": "zero_world",
    "verify_save": "guard",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'weights')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
