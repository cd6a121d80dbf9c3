"""A session's results, gathered from its reports, in the form that ``docs/report.md`` gives."""

from __future__ import annotations

import platform
import re
from typing import Any

import pytest

from pytest_zero3 import __version__, libraries

FORMAT, VERSION = "pytest-zero3-report", 1

_WORLD_ID = re.compile(r"\[zero\d-ws\d+\]$|-zero\d-ws\d+(?=[-\]])|(?<=\[)zero\d-ws\d+-")


def _outcome(report: pytest.TestReport) -> str:
    bug = getattr(report, "zero3_bug", None)
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if report.passed:
        return "fixed" if bug else "passed"
    if hasattr(report, "wasxfail"):
        return "known-bug" if bug else "xfailed"
    return "skipped"


class Results:
    def __init__(self) -> None:
        self.tests: dict[str, dict[str, Any]] = {}
        self.worlds = 0
        self.devices: set[str] = set()
        self.launch: set[str] = set()
        self.cold_reasons: set[str] = set()
        self.known_bugs: dict[str, dict[str, Any]] = {}
        self.collection_errors: list[dict[str, str]] = []
        self._imported: dict[str, Any] = {}
        self._shims: dict[str, str] = {}

    def add(self, report: pytest.TestReport) -> None:
        name = report.nodeid.partition("::")[2] or report.nodeid
        test = self.tests.setdefault(
            report.nodeid,
            {
                "nodeid": report.nodeid,
                "scenario": _WORLD_ID.sub("", name),
                **dict.fromkeys(["stage", "world_size", "outcome"]),
                "duration": 0.0,
                **dict.fromkeys(["reason", "known_bug", "failure"]),
            },
        )
        if type(report) is pytest.TestReport:
            test["duration"] += report.duration
        elif not report.failed:  # a subtest
            return
        if facts := getattr(report, "zero3", None):
            self._add_facts(test, facts)
        decides = report.failed or report.skipped or report.when == "call"
        if decides and test["outcome"] not in ("failed", "error"):
            self._decide(test, report)

    def _add_facts(self, test: dict[str, Any], facts: dict[str, Any]) -> None:
        test.update(stage=facts["stage"], world_size=facts["world_size"])
        if facts.get("worlds"):
            self.worlds += facts["worlds"]
            self.devices.add(facts["device"])
            self.launch.add(facts["launch"])
            self.cold_reasons.update(filter(None, [facts["cold_reason"]]))
        self._imported.update(facts.get("imported", {}))
        self._shims.update(facts.get("shims", {}))

    def _decide(self, test: dict[str, Any], report: pytest.TestReport) -> None:
        test.update(outcome=_outcome(report), reason=getattr(report, "wasxfail", None))
        if bug := getattr(report, "zero3_bug", None):
            test["known_bug"] = bug["id"]
            if bug["status"] == "present" or bug["id"] not in self.known_bugs:
                self.known_bugs[bug["id"]] = bug
        if test["outcome"] == "skipped" and isinstance(report.longrepr, tuple):
            test["reason"] = report.longrepr[2].removeprefix("Skipped: ")
        elif not report.passed:
            text = report.longreprtext
            error = getattr(report, "zero3_error", {"type": "Failed", "message": text})
            test["failure"] = {
                "phase": report.when,
                "type": error["type"],
                "message": error["message"],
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
