"""Known bugs: strict expected failures that depend on the installed versions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from packaging.version import Version

from pytest_zero3 import libraries

if TYPE_CHECKING:
    import pytest


class Where(NamedTuple):
    name: str
    stage: int
    size: int
    device: str


@dataclass(frozen=True, kw_only=True)
class KnownBug:
    """An upstream bug, for ``@pytest.mark.zero_known_bug``."""

    id: str
    title: str
    #: The fix or the workaround.
    advice: str
    #: Requirements, such as ``"peft==0.15.0"``, that all hold where the bug is present.
    affected: Sequence[str]
    #: A regular expression that is searched for in ``ExceptionType: message``.
    failure: str
    link: str | None = None
    #: For a bug with no fix yet, the newest versions that it was seen on.
    last_seen: Mapping[str, str] = field(default_factory=dict)
    stages: Sequence[int] = (0, 1, 2, 3)
    devices: Sequence[str] = ("cpu", "cuda")
    min_world_size: int = 1
    max_world_size: int | None = None
    #: False where the bug may break this test but need not.
    strict: bool = True

    def applies(self, where: Where) -> bool:
        return (
            where.stage in self.stages
            and where.device in self.devices
            and self.min_world_size <= where.size <= (self.max_world_size or where.size)
            and all(map(libraries.satisfied, self.affected))
        )

    def explains(self, error: Mapping[str, str]) -> bool:
        """Whether an error, given by its ``type`` and ``message``, is this bug's failure."""
        return bool(re.search(self.failure, f"{error['type']}: {error['message']}", re.DOTALL))

    def may_be_fixed(self) -> bool:
        """Whether something newer is installed than any release that it was seen on.

        So is a pre-release, which may be from before or after the fix.
        """
        return any(map(libraries.is_prerelease, self.affected)) or any(
            (found := libraries.version(name)) and Version(Version(found).public) > Version(seen)
            for name, seen in self.last_seen.items()
        )


def _attach(report: pytest.TestReport, bug: KnownBug, status: str) -> None:
    names = ("id", "title", "link", "advice")
    vars(report)["zero3_bug"] = {name: getattr(bug, name) for name in names} | {"status": status}


def judge(report: pytest.TestReport, bugs: Sequence[KnownBug]) -> None:
    """Turn a known failure into an expected one, and the lack of it into a failure."""
    if report.failed and (error := getattr(report, "zero3_error", None)):
        for bug in bugs:
            if bug.explains(error):
                report.outcome, report.wasxfail = "skipped", f"known bug {bug.id}: {bug.title}"
                _attach(report, bug, "present")
                return
    elif report.passed and report.when == "call" and (due := [b for b in bugs if b.strict]):
        if overdue := [bug for bug in due if not bug.may_be_fixed()]:
            report.outcome = "failed"
            report.longrepr = (
                f"[XPASS(strict)] known bug {overdue[0].id} should show with "
                f"{', '.join(overdue[0].affected)}, but it passed; mend the test or the record"
            )
        else:
            _attach(report, due[0], "fixed")
