"""The suite's markers, one for each library."""

from __future__ import annotations

import pytest

#: What the scenarios of each library need besides deepspeed.
LIBRARIES = {
    "deepspeed": [],
    "accelerate": ["accelerate"],
    "transformers": ["transformers", "accelerate"],
    "peft": ["peft", "transformers", "accelerate"],
    "trl": ["trl", "peft", "datasets"],
    "lightning": ["lightning"],
}


def pytest_configure(config: pytest.Config) -> None:
    for name in LIBRARIES:
        config.addinivalue_line("markers", f"{name}: a ZeRO scenario that exercises {name}")


def pytest_itemcollected(item: pytest.Item) -> None:
    for name, needed in LIBRARIES.items():
        if item.get_closest_marker(name):
            item.add_marker(pytest.mark.zero_requires(*needed))
