"""Checks every save of a real training run. It needs no pytest, and installs no shim.

Each callback imports its own framework, so they load on first use.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_zero3.guard.lightning import LightningGuard
    from pytest_zero3.guard.trainer import TrainerGuard
    from pytest_zero3.guard.verify import GuardWarning, verify_save

__all__ = ["GuardWarning", "LightningGuard", "TrainerGuard", "verify_save"]

_HOMES = {"LightningGuard": "lightning", "TrainerGuard": "trainer"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'verify')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
