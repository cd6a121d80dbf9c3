"""The oracle of every sweep is the same work without ZeRO."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pytest

from pytest_zero3.suite.scenario import Case


@contextmanager
def plainly(case: Case) -> Iterator[None]:
    """Do work without ZeRO. If that fails, the test says nothing about ZeRO, and is skipped."""
    try:
        with case.without_zero():
            yield
    except Exception as error:
        said = " ".join(str(error).split())[:160]
        pytest.skip(f"fails without ZeRO too ({type(error).__name__}: {said})")


def seed(number: int) -> None:
    """Seed every generator that a model may draw from, as speech models draw from numpy's."""
    import numpy
    import torch

    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def perturb(model: Any) -> Any:
    """Move every trainable parameter, so that none can be taken for one newly initialised."""
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 50)
    return model


def with_gradients(model: Any) -> set[str]:
    """The parameters that a backward pass has reached, by more than rounding."""
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and parameter.numel() and parameter.grad.abs().max() > 1e-6
    }


def assert_moved(names: set[str], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    import torch

    still = sorted(name for name in names if torch.equal(before[name], after[name]))
    assert not still, f"not trained under ZeRO, although trained without: {', '.join(still)}"
