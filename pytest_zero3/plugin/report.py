"""A session's results, gathered from its reports, in the form that ``docs/report.md`` gives."""

from __future__ import annotations

import platform
from typing import Any

import pytest

from pytest_zero3 import __version__, libraries
from pytest_zero3.plugin import attached
from pytest_zero3.world_ids import scenario_name

FORMAT, VERSION = "pytest-zero3-report", 1


def _outcome(report: pytest.TestReport) -> str:
    bug = attached.bug_of(report)
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if report.passed:
        return "fixed" if bug else "passed"
    if hasattr(report, "wasxfail"):
        return "known-bug" if bug else "xfailed"
    return "skipped"


class SessionResults:
    """Gathers a session's results. Give it every report with `add`, then call `as_json`."""

    def __init__(self) -> None:
        self.tests: dict[str, dict[str, Any]] = {}
        self.worlds = 0
        self.devices: set[str] = set()
        self.launch: set[str] = set()
        self.cold_reasons: set[str] = set()
        self.known_bugs: dict[str, attached.Bug] = {}
        self.collection_errors: list[dict[str, str]] = []
        self._imported: dict[str, Any] = {}
        self._shims: dict[str, str] = {}

    def add(self, report: pytest.TestReport) -> None:
        name = report.nodeid.partition("::")[2] or report.nodeid
        test = self.tests.setdefault(
            report.nodeid,
            {
                "nodeid": report.nodeid,
                "scenario": scenario_name(name),
                **dict.fromkeys(["stage", "world_size", "outcome"]),
                "duration": 0.0,
                **dict.fromkeys(["reason", "known_bug", "failure"]),
            },
        )
        if type(report) is pytest.TestReport:
            test["duration"] += report.duration
        elif not report.failed:  # a subtest
            return
        if worlds := attached.worlds_of(report):
            self._add_worlds(test, worlds)
        decides = report.failed or report.skipped or report.when == "call"
        if decides and test["outcome"] not in ("failed", "error"):
            self._decide(test, report)

    def _add_worlds(self, test: dict[str, Any], worlds: attached.Worlds) -> None:
        test.update(stage=worlds["stage"], world_size=worlds["world_size"])
        if worlds["count"]:
            self.worlds += worlds["count"]
            self.devices.add(worlds["device"])
            self.launch.add(worlds["mode"])
            self.cold_reasons.update(filter(None, [worlds["cold_reason"]]))
        self._imported.update(worlds["imported"])
        self._shims.update(worlds["shims"])

    def _decide(self, test: dict[str, Any], report: pytest.TestReport) -> None:
        test.update(outcome=_outcome(report), reason=getattr(report, "wasxfail", None))
        if bug := attached.bug_of(report):
            test["known_bug"] = bug["id"]
            if bug["status"] == "present" or bug["id"] not in self.known_bugs:
                self.known_bugs[bug["id"]] = bug
        if test["outcome"] == "skipped" and isinstance(report.longrepr, tuple):
            test["reason"] = report.longrepr[2].removeprefix("Skipped: ")
        elif not report.passed:
            text = report.longreprtext
            error = attached.error_of(report)
            test["failure"] = {
                "phase": report.when,
                "type": error["type"] if error else "Failed",
                "message": error["message"] if error else text,
                "text": text,
            }

    def as_json(self, exit_status: int) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "plugin": __version__,
            "python": platform.python_version(),
            "exit_status": exit_status,
            "worlds": self.worlds,
            "devices": sorted(self.devices),
            "launch": sorted(self.launch),
            "installed": libraries.installed(),
            "imported": dict(sorted(self._imported.items())),
            "shims": [{"name": name, "reason": reason} for name, reason in self._shims.items()],
            "known_bugs": list(self.known_bugs.values()),
            "collection_errors": self.collection_errors,
            # A test that was interrupted has no outcome.
            "tests": [test for test in self.tests.values() if test["outcome"]],
        }
