"""The assertions, and the functions beside them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.checker import Checker
from pytest_zero3.weights.checkpoint import NothingSaved
from pytest_zero3.weights.checks.values import Tolerance
from pytest_zero3.weights.choose import read_one
from pytest_zero3.weights.discover import discover
from pytest_zero3.weights.findings import Finding, has_error
from pytest_zero3.weights.references import Reference, as_path
from pytest_zero3.weights.render import render

if TYPE_CHECKING:
    from torch import Tensor

Saved = Mapping[str, Any] | str | os.PathLike[str]


class WeightsError(AssertionError):
    """The saved weights are not whole. ``findings`` holds all that the message abridges."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(render(findings))
        self.findings = list(findings)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


def assert_full_shapes(saved: Saved, reference: object = None, *, strict: bool = False) -> None:
    """Fail unless every saved tensor is whole; with a reference, unless keys and shapes match.

    ``saved`` is a mapping, a snapshot or a path. ``reference`` may also be a live model, and then
    under ZeRO-3 every rank must make the call. No values are read from disk. With ``strict``,
    keys that can be held neither to a reference nor to a config raise ``Zero3Error``.
    """
    __tracebackhide__ = True
    truth = None if reference is None else Reference.of(reference)
    _raise_for(_findings(saved, Checker(truth), strict))


def assert_same_weights(
    saved: Saved, reference: object, *, rtol: float = 0, atol: float = 0
) -> None:
    """Fail unless keys, shapes, dtypes and values match the reference's.

    Floats of different widths are compared in the narrower. They must then be equal, or within
    ``atol + rtol * abs(reference)``.
    """
    __tracebackhide__ = True
    tolerance = Tolerance(rtol, atol)
    _raise_for(_findings(saved, Checker(Reference.of(reference), tolerance)))


def check_weights(
    saved: Saved,
    reference: object = None,
    *,
    values: bool = False,
    strict: bool = False,
    rtol: float = 0,
    atol: float = 0,
) -> list[Finding]:
    """The findings that ``zero3 check`` would print, warnings included. A fault does not raise."""
    tolerance = Tolerance(rtol, atol)
    truth = None if reference is None else Reference.of(reference)
    return _findings(saved, Checker(truth, tolerance, scan=values), strict)


def read_weights(path: str | os.PathLike[str]) -> Mapping[str, Tensor]:
    """The weights at a path, in any format, as a mapping that reads each tensor when asked."""
    place = as_path(path)
    if place is None:
        raise Zero3Error(f"read_weights needs a path, not a {type(path).__name__}")
    return read_one(place, discover(place))


def _findings(saved: object, checker: Checker, strict: bool = False) -> list[Finding]:
    __tracebackhide__ = True
    try:
        results = [each.strictly() if strict else each for each in checker.results(saved)]
    except NothingSaved as nothing:
        return [nothing.finding]
    for result in results:
        if result.error:
            raise Zero3Error(*result.error.args)
    return [each for result in results for each in result.findings]


def _raise_for(findings: list[Finding]) -> None:
    __tracebackhide__ = True
    if has_error(findings):
        raise WeightsError(findings)
    if findings:
        warnings.warn(render(findings), stacklevel=3)
