"""What we attach to pytest's reports. As attributes of a report, these also cross xdist."""

from __future__ import annotations

from typing import TypedDict

import pytest

from pytest_zero3.world.messages import Error, Imported


class Bug(TypedDict):
    """A known bug that a test met."""

    id: str
    title: str
    link: str | None
    advice: str
    #: ``present`` or ``fixed``.
    status: str
    #: The first that its record names.
    library: str | None
    #: How it showed: ``silent``, ``crash`` or ``hang``. None if it is fixed.
    effect: str | None


class Worlds(TypedDict):
    """What the worlds of one test showed. It is on the test's teardown report."""

    stage: int
    world_size: int
    #: How many started. A Hypothesis test has one for each example.
    count: int
    device: str
    mode: str
    cold_reason: str | None
    shims: dict[str, str]
    #: The modules that no earlier test's ranks had imported.
    imported: dict[str, Imported]


def attach(
    report: pytest.TestReport,
    *,
    error: Error | None = None,
    bug: Bug | None = None,
    worlds: Worlds | None = None,
) -> None:
    given = {"zero3_error": error, "zero3_bug": bug, "zero3": worlds}
    vars(report).update({name: value for name, value in given.items() if value})


def error_of(report: pytest.TestReport) -> Error | None:
    return getattr(report, "zero3_error", None)


def bug_of(report: pytest.TestReport) -> Bug | None:
    return getattr(report, "zero3_bug", None)


def worlds_of(report: pytest.TestReport) -> Worlds | None:
    return getattr(report, "zero3", None)
