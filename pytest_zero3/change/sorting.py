"""Sorts each test by its outcomes before and after a change. Known-bug records play no part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pytest_zero3.bisect.verdict import Outcome
from pytest_zero3.output.status import Status

Test = Mapping[str, Any]
_PASSED_AGAINST_A_RECORD = "[XPASS(strict)]"


class Effect(Enum):
    """What the change did to a test. The values are the keys in the JSON results."""

    BROKEN = "broken"
    FIXED = "fixed"
    FAILING_ALREADY = "failing_already"
    FLAKY = "flaky"
    #: It ran before the change, and is now skipped or gone.
    NOT_RUN = "not_run"


@dataclass(frozen=True)
class SortedTest:
    nodeid: str
    effect: Effect
    before: Outcome
    after: Outcome
    #: The known bug that it fails on, or failed on.
    known_bug: str | None = None
    #: For a broken test, the commands that run it alone and that find the commit at fault.
    reproduce: str | None = None
    bisect: str | None = None


@dataclass
class ChangeResult:
    """The verdict on one stack."""

    stack: str
    #: The commit that the checkout was compared with.
    base: str
    differences: list[SortedTest] = field(default_factory=list)
    #: How many tests pass both before and after.
    passing: int = 0
    is_base_cached: bool = False
    #: Why there is no verdict, or only part of one.
    problem: str | None = None

    def of(self, effect: Effect) -> list[SortedTest]:
        return [each for each in self.differences if each.effect is effect]

    @property
    def status(self) -> Status:
        if self.of(Effect.BROKEN):
            return Status.FAULT
        return Status.NO_VERDICT if self.problem or self.of(Effect.NOT_RUN) else Status.SOUND


def outcome_of(test: Test | None) -> Outcome:
    """What really happened, whether or not a marker expected it."""
    if test is None:
        return Outcome("skipped", message="it was not collected")
    failure = test.get("failure")
    if test["outcome"] in ("passed", "fixed"):
        return Outcome("passed")
    if not failure:
        return Outcome("skipped", message=test.get("reason") or "")
    if failure["message"].startswith(_PASSED_AGAINST_A_RECORD):
        return Outcome("passed")
    return Outcome("failed", failure["phase"], failure["type"], failure["message"])


def is_same(one: Test | None, other: Test | None) -> bool:
    """Whether both passed, both were skipped, or both failed in the same way."""
    a, b = outcome_of(one), outcome_of(other)
    if a.status != b.status or a.status != "failed":
        return a.status == b.status
    bug = one and one.get("known_bug")
    return a.signature == b.signature or bool(bug and other and bug == other.get("known_bug"))


def _effect(before: Test | None, after: Test | None) -> Effect | None:
    old, new = outcome_of(before).status, outcome_of(after).status
    if new == "skipped":
        return None if old == "skipped" else Effect.NOT_RUN
    if new == "passed":
        return Effect.FIXED if old == "failed" else None
    # A test that a new version number has let run may meet a bug that was there all along.
    is_old = is_same(before, after) or (old == "skipped" and after and after.get("known_bug"))
    return Effect.FAILING_ALREADY if is_old else Effect.BROKEN


def by_id(tests: Sequence[Test]) -> dict[str, Test]:
    return {test["nodeid"]: test for test in tests}


def differences(before: Sequence[Test], after: Sequence[Test]) -> Iterator[SortedTest]:
    old, new = by_id(before), by_id(after)
    for nodeid in dict.fromkeys([*new, *old]):
        pair = old.get(nodeid), new.get(nodeid)
        if effect := _effect(*pair):
            failing = pair[effect is not Effect.FIXED]
            bug = failing.get("known_bug") if failing else None
            yield SortedTest(nodeid, effect, outcome_of(pair[0]), outcome_of(pair[1]), bug)
