"""Holding a test's outcome to the known bugs that it is marked with."""

from __future__ import annotations

from collections.abc import Sequence

import pytest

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


def _record(bug: KnownBug, status: str) -> attached.Bug:
    return attached.Bug(id=bug.id, title=bug.title, link=bug.link, advice=bug.advice, status=status)


def apply(report: pytest.TestReport, bugs: Sequence[KnownBug]) -> None:
    """Turn a known failure into an expected one, and the lack of it into a failure."""
    if report.failed and (error := attached.error_of(report)):
        for bug in bugs:
            if bug.explains(error["type"], error["message"]):
                report.outcome, report.wasxfail = "skipped", f"known bug {bug.id}: {bug.title}"
                attached.attach(report, bug=_record(bug, "present"))
                return
    elif report.passed and report.when == "call" and (due := [b for b in bugs if b.strict]):
        if overdue := [bug for bug in due if not bug.may_be_fixed()]:
            report.outcome = "failed"
            report.longrepr = (
                f"[XPASS(strict)] known bug {overdue[0].id} should show with "
                f"{', '.join(overdue[0].affected)}, but it passed; fix the test or the record"
            )
        else:
            attached.attach(report, bug=_record(due[0], "fixed"))
