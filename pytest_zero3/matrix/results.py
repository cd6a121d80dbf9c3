"""What a matrix run found, and its JSON form."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pytest_zero3 import __version__
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.status import Status, overall

FORMAT = "pytest-zero3-matrix"
FORMAT_VERSION = 1
FAILED = ("failed", "error")
_TEST_KEYS = {"nodeid", "scenario", "stage", "world_size", "outcome", "command"}


@dataclass(frozen=True)
class StackResult:
    """One column group of the grid. The fields are the stored format: see docs/matrix.md."""

    name: str
    #: ``passed``, ``failed``, ``no-verdict`` or ``not-built``.
    status: str
    command: str
    overrides: list[str] = field(default_factory=list)
    description: str = ""
    date: str | None = None
    problem: str | None = None
    log: str | None = None
    installed: dict[str, str] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    python: str | None = None
    devices: list[str] = field(default_factory=list)
    finished: str | None = None
    seconds: float = 0.0
    known_bugs: list[dict[str, Any]] = field(default_factory=list)
    tests: list[dict[str, Any]] = field(default_factory=list)

    @property
    def label(self) -> str:
        return " + ".join([self.name, *self.overrides])

    def summary(self) -> str:
        if self.status == "not-built":
            return "could not build"
        counts = Counter("failed" if t["outcome"] in FAILED else t["outcome"] for t in self.tests)
        words = {"known-bug": "hit a known bug", "fixed": "passed despite a known bug"}
        order = ["failed", "passed", "known-bug", "fixed", "xfailed", "skipped"]
        parts = [
            f"{counts[outcome]} {words.get(outcome, outcome)}"
            for outcome in dict.fromkeys([*order, *counts])
            if counts[outcome]
        ]
        return ", ".join(["no verdict", *parts] if self.status == "no-verdict" else parts)

    def bug(self, test: dict[str, Any]) -> dict[str, Any] | None:
        return next((bug for bug in self.known_bugs if bug["id"] == test.get("known_bug")), None)


def exit_status(results: Iterable[StackResult]) -> Status:
    decided = {"passed": Status.SOUND, "failed": Status.FAULT}
    return overall(decided.get(result.status, Status.NO_VERDICT) for result in results)


def to_json(results: Sequence[StackResult], **more: object) -> str:
    document = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "plugin": __version__,
        "exit_status": exit_status(results),
        "stacks": [asdict(result) for result in results],
        **more,
    }
    return json.dumps(document, indent=1) + "\n"


def load(path: Path) -> list[StackResult]:
    known = {each.name for each in fields(StackResult)}
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError
        if document["version"] != FORMAT_VERSION:
            raise Zero3Error(
                f"{path} has version {document['version']}, and this pytest-zero3 reads "
                f"version {FORMAT_VERSION}; upgrade it"
            )
        results = [
            StackResult(**{key: value for key, value in entry.items() if key in known})
            for entry in document["stacks"]
        ]
        if not results or any(_TEST_KEYS - test.keys() for r in results for test in r.tests):
            raise ValueError
    except OSError as error:
        raise Zero3Error(f"{path}: {error.strerror}; give a file that --json wrote") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Zero3Error(
            f"{path} holds no matrix results; give a whole file that `zero3 matrix --json` wrote"
        ) from None
    return results


def merge(results: Iterable[StackResult]) -> list[StackResult]:
    """One result for each label, in order of first appearance.

    Finished runs on the same versions add up, so a stack can be run in pieces, and a test that
    ran again counts as it did last. Otherwise the later run replaces the earlier.
    """
    merged: dict[str, StackResult] = {}
    for new in results:
        old = merged.get(new.label)
        if old and old.installed == new.installed and not (old.problem or new.problem):
            tests = list({test["nodeid"]: test for test in [*old.tests, *new.tests]}.values())
            bugs = {bug["id"]: bug for bug in [*old.known_bugs, *new.known_bugs]}
            met = {test.get("known_bug") for test in tests}
            new = replace(
                new,
                status="failed" if any(test["outcome"] in FAILED for test in tests) else "passed",
                tests=tests,
                known_bugs=[bug for id_, bug in bugs.items() if id_ in met],
                imported={**old.imported, **new.imported},
                devices=sorted({*old.devices, *new.devices}),
                seconds=round(old.seconds + new.seconds, 1),
            )
        merged[new.label] = new
    return list(merged.values())
