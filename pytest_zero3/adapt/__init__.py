"""What a rank changes around a script that was written for GPUs and a large model.

Each module patches libraries as they are imported, and notes in the journal what it changed.
None touches how weights are gathered or saved.
"""

from __future__ import annotations

from collections.abc import Callable

from pytest_zero3.adapt import (
    configs,
    cuda,
    hub,
    journal,
    optimizers,
    placement,
    stand_ins,
    steps,
    twins,
    writes,
)
from pytest_zero3.adapt.ledger import Ledger
from pytest_zero3.adapt.plan import Plan
from pytest_zero3.frameworks import shims


def install(plan: Plan, device: str, send: Callable[..., object]) -> None:
    journal.begin(send)
    shims.install(device, lambda shim: journal.tell("shim", name=shim.name))
    configs.install(plan, device)
    placement.install(device)
    if device == "cpu":
        cuda.install()
        optimizers.install()
    if plan.tiny:
        hub.install(Ledger(plan.scratch))
        twins.install(plan)
        stand_ins.install(plan)
    steps.install(plan)
    writes.install(plan)
