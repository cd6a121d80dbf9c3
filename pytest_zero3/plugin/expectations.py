"""Holding a test's outcome to the known bugs that it is marked with."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pytest
from packaging.requirements import Requirement

from pytest_zero3 import libraries
from pytest_zero3.frames import is_installed
from pytest_zero3.known_bugs import KnownBug, Where
from pytest_zero3.plugin import attached
from pytest_zero3.plugin.selection import Shape


def known_bugs(item: pytest.Item, shape: Shape, device: str) -> list[KnownBug]:
    """The test's known bugs that affect the installed versions in this world."""
    if item.config.option.runxfail:
        return []
    where = Where(item.name, shape.stage, shape.size, device)
    bugs = (bug for mark in item.iter_markers("zero_known_bug") for bug in mark.args)
    return [bug for bug in bugs if bug.applies(where)]


#: Only a check of ours noticed these. The libraries raised nothing.
_SILENT = ("WeightsError", "ParityError", "AssertionError")


def _record(bug: KnownBug, error_type: str | None) -> attached.Bug:
    effect = "silent" if error_type in _SILENT else "hang" if error_type == "Timeout" else "crash"
    return attached.Bug(
        id=bug.id,
        title=bug.title,
        link=bug.link,
        advice=bug.advice,
        status="present" if error_type else "fixed",
        library=next((Requirement(each).name for each in bug.affected), None),
        effect=effect if error_type else None,
    )


def _kind(error_type: str, report: pytest.TestReport) -> str:
    """A library's own ``assert`` is a crash like any other."""
    place = getattr(getattr(report.longrepr, "reprcrash", None), "path", "")
    is_theirs = is_installed(place) and not re.search(r"/(pytest_zero3|torch/testing)/", place)
    return "Crash" if error_type == "AssertionError" and is_theirs else error_type


def _is_due(bug: KnownBug) -> bool:
    """False also for a pre-release that is merely next to the affected releases."""
    return bug.strict and all(map(libraries.satisfied, bug.affected))


def apply(report: pytest.TestReport, bugs: Sequence[KnownBug]) -> None:
    """Turn a known failure into an expected one, and the lack of it into a failure."""
    if report.failed and (error := attached.error_of(report)):
        for bug in bugs:
            if bug.explains(error["type"], error["message"]):
                report.outcome, report.wasxfail = "skipped", f"known bug {bug.id}: {bug.title}"
                attached.attach(report, bug=_record(bug, _kind(error["type"], report)))
                return
    elif report.passed and report.when == "call" and (due := list(filter(_is_due, bugs))):
        if overdue := [bug for bug in due if not bug.may_be_fixed()]:
            report.outcome = "failed"
            report.longrepr = (
                f"[XPASS(strict)] known bug {overdue[0].id} should show with "
                f"{', '.join(overdue[0].affected)}, but it passed; fix the test or the record"
            )
        else:
            attached.attach(report, bug=_record(due[0], None))
