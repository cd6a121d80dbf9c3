"""The suite's markers, its known bugs and the ``case`` fixture."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_zero3.suite import bugs
from pytest_zero3.suite.scenario import Case, Scenario

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

#: What the scenarios of each library need besides deepspeed.
LIBRARIES = {
    "deepspeed": [],
    "accelerate": ["accelerate>=1.0.1"],
    "transformers": ["transformers", "accelerate"],
    "peft": ["peft", "transformers", "accelerate"],
    "trl": ["trl", "peft", "datasets"],
    "lightning": ["lightning"],
}


def pytest_configure(config: pytest.Config) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # in a host, before it imports any library
        os.environ.setdefault("HF_HUB_OFFLINE", "1")
    for name in LIBRARIES:
        config.addinivalue_line("markers", f"{name}: a ZeRO scenario that exercises {name}")
    config.addinivalue_line("markers", "parity: a scenario that holds training to plain torch")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    is_sweeps = collection_path == Path(__file__).with_name("sweeps")
    return True if is_sweeps and not config.getoption("zero_sweep") else None


def pytest_itemcollected(item: pytest.Item) -> None:
    # The libraries warn of each other hundreds of times. Any -W option shows that again.
    if not item.config.getoption("pythonwarnings"):
        item.add_marker(pytest.mark.filterwarnings("ignore"))
    for name, needed in LIBRARIES.items():
        if item.get_closest_marker(name):
            item.add_marker(pytest.mark.zero_requires(*needed))
    if known := bugs.of_test(item.name):
        item.add_marker(pytest.mark.zero_known_bug(*known))


@pytest.fixture(autouse=True)
def _no_lucky_zeros(zero_world: ZeroWorld) -> None:
    """Fill ``torch.empty`` with NaN. Memory that nobody wrote is otherwise zero by luck."""
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture
def case(scenario: Scenario, zero_world: ZeroWorld, request: pytest.FixtureRequest) -> Case:
    return Case(scenario, zero_world, request.getfixturevalue)
