"""Repeats a tiny run where its stack, its length or its width may have hidden the report's bug."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from pytest_zero3.output.status import Status, overall
from pytest_zero3.script import lacking, listed
from pytest_zero3.script.command import LAUNCHERS, project_roots
from pytest_zero3.script.data_forms import ROWS
from pytest_zero3.script.ending import BEFORE_ZERO, CPU_BUG
from pytest_zero3.script.late_saves import MOST_STEPS
from pytest_zero3.script.later import (
    deepspeed_of_the_day,
    earlier_releases,
    is_guessed,
    later_releases,
    releases_after,
)
from pytest_zero3.script.limits import CORE, LIGER, UNUSABLE
from pytest_zero3.script.misfits import width_needed
from pytest_zero3.script.needs import FRAMEWORKS
from pytest_zero3.script.plan import LOADER_CUT, MADE_UP, WITHOUT_EXPERTS, WITHOUT_LIGER
from pytest_zero3.script.render import RunSummary
from pytest_zero3.script.run import ScriptRun
from pytest_zero3.script.written import move_aside
from pytest_zero3.stacks.spec import BuildError
from pytest_zero3.world.explain import TIMED_OUT

_OF_LENGTHS = re.compile(rf"\b{ROWS}\b|\d != \d|(?i:lengths?\b|numbers? of (samples|predictions))")


class Extent(NamedTuple):
    """The options of these names. What the user gave stands."""

    steps: int | None = None
    width: int | None = None


class Attempt(NamedTuple):
    summary: RunSummary
    #: The version of each package of its stack, and the packages that ``--with`` chose.
    used: dict[str, str]
    chosen: Sequence[str]

    @property
    def told(self) -> set[str]:
        """The packages whose release ``--with`` or the report's traceback gives."""
        environment = self.summary.runs[0].script.environment
        return {*self.chosen, *(environment.stack.traced if environment else ())}

    @property
    def reported(self) -> dict[str, str]:
        environment = self.summary.runs[0].script.environment
        return dict(environment.stack.reported) if environment else {}

    @property
    def listed(self) -> dict[str, str]:
        """The requirements of the project around the script."""
        script = self.summary.runs[0].script
        folder = script.cwd / script.launch.folder
        return listed.packages(folder, *project_roots(script.cwd, folder / script.launch.argv[0]))

    @property
    def status(self) -> Status:
        return overall(each.verdict.status for each in self.summary.runs)

    @property
    def status_apart_from_gradients(self) -> Status:
        return overall(each.verdict.apart_from_gradients.status for each in self.summary.runs)

    @property
    def has_found_it(self) -> bool:
        """Whether it ended in a fault, a named refusal or the report's error."""
        failures = filter(None, (run.verdict.failure for run in self.summary.runs))
        is_named = any(each.is_explained and each.excuse == BEFORE_ZERO for each in failures)
        is_fault = self.status_apart_from_gradients == Status.FAULT
        return bool(is_fault or is_named or self.summary.shared_error)


def _missed_rows(run: ScriptRun) -> bool:
    failure = run.verdict.failure
    is_of_length = failure and failure.excuse and _OF_LENGTHS.search(failure.message)
    return bool(is_of_length and {LOADER_CUT, MADE_UP} <= run.traits)


class Attempts:
    """Makes the first attempt at once. `counted` is the one whose verdict counts so far."""

    def __init__(
        self,
        attempt: Callable[[list[str], Extent], Attempt],
        overrides: Sequence[str],
        extent: Extent,
        say: Callable[[str], None],
    ) -> None:
        self._attempt, self._overrides, self._say = attempt, list(overrides), say
        self._extent, self._given = extent, set(overrides)
        self.counted = self.last = attempt(self._overrides, extent)

    def add_what_lacks(self) -> None:
        """This ends, as each package is added at most once, and then bounded at most once."""
        while True:
            summary, used, chosen = self.counted
            said, own = lacking.complaints(summary.runs), self.counted.listed
            unbounded = (set(self._overrides) - self._given) & used.keys()
            wanted = lacking.requirements(said, used, set(chosen) - unbounded, own)
            reason = "the stack lacks something" if wanted else "a package cannot be imported"
            wanted = wanted or self._newer_helpers()
            if not (wanted and self._again(reason, wanted)):
                return

    def turn_on_liger(self) -> None:
        """Most reports that turn it on are about something else, and it is slow on a CPU."""
        first = self.counted
        if first.status_apart_from_gradients != Status.SOUND or LIGER in first.chosen:
            return
        if any(WITHOUT_LIGER in run.traits for run in first.summary.runs):
            before = self._overrides
            if self._again("that was without Liger", [LIGER]):
                self._prefer_a_verdict(first)
            if self.counted is first:
                self._overrides = before

    def _prefer_a_verdict(self, first: Attempt) -> None:
        if first.status != Status.NO_VERDICT == self.counted.status:
            self._say("that gave no verdict, so the earlier one stands")
            self.counted = first

    def reach_late_save(self) -> None:
        late = self.counted.summary.late_save
        if self._extent.steps is None and late and late.step <= MOST_STEPS:
            self._lengthen(str(late), late.steps)

    def go_through_the_data(self) -> None:
        """A script may hold the number of its predictions to that of its rows."""
        if self._extent.steps is None and any(map(_missed_rows, self.counted.summary.runs)):
            self._lengthen("the script may have missed the rows that the step limit left out", 0)

    def fit_the_width(self) -> None:
        needs = filter(None, map(width_needed, self.counted.summary.runs))
        if self._extent.width is None and (need := next(needs, None)):
            self._extent = self._extent._replace(width=need.width)
            why = f"{need.why}, so next is --width {need.width}"
            self._repeat(why, self._overrides, self._extent)
            self.add_what_lacks()

    def _lengthen(self, why: str, steps: int) -> None:
        first, extent = self.counted, self._extent._replace(steps=steps)
        self._repeat(f"{why}, so next is --steps {steps}", self._overrides, extent)
        failures = filter(None, (run.verdict.failure for run in self.counted.summary.runs))
        if any(each.message.startswith(TIMED_OUT) for each in failures):
            self._say("that took too long, so the earlier verdict stands")
            self.counted = first
        else:
            self._extent = extent

    def _newer_helpers(self) -> list[str]:
        summary, used, chosen = self.counted
        failures = filter(None, (run.verdict.failure for run in summary.runs))
        names = (set(map(lacking.unimportable, failures)) & used.keys()) - CORE - UNUSABLE
        return [
            f"{name}=={release}"
            for name in sorted(filter(None, names - set(chosen)))
            for release in releases_after(name, Version(used[name]))[-1:]
        ]

    def try_the_projects_own(self) -> None:
        """A reporter installs a project once, and its code may not fit the releases of the day."""
        first, before = self.counted, self._overrides
        run = first.summary.runs[0]
        if not (run.script.environment and run.verdict.failure) or first.has_found_it:
            return
        names = lacking.misfitting(run.verdict.failure) - {*first.told, *first.reported}
        wanted = listed.oldest([v for k, v in first.listed.items() if k in names], first.used)
        if wanted and self._again("the project allows an older release", wanted):
            self.add_what_lacks()
            if self.counted.status == Status.NO_VERDICT and not self.counted.has_found_it:
                self._say("that gave no verdict either, so the earlier one stands")
                self.counted, self._overrides = first, before

    def try_the_checkout(self, folder: Path) -> None:
        """A report from a library's repository may be about code that no release has."""
        first = self.counted
        # A framework's checkout has run already, unless its release's command started the run.
        started = LAUNCHERS.get(first.summary.runs[0].script.launch.program or "")
        released = {
            name for name, each in first.reported.items() if not Version(each).is_devrelease
        }
        unused = CORE - (FRAMEWORKS - {started}) - UNUSABLE - released - set(first.chosen)
        names = listed.projects(folder).keys() & unused
        if names and not first.has_found_it:
            before, why = self._overrides, f"this folder is a checkout of {min(names)}"
            if self._build(f"{why}, so next is --with .", [*before, "."]):
                self.add_what_lacks()
                self._prefer_a_verdict(first)
            if self.counted is first:
                self._overrides = before

    def try_later_releases(self, report: Path | None) -> None:
        """A build from git lies between two releases, and the later may have its bug or its API."""
        summary, used, chosen = first = self.counted
        if first.has_found_it:
            return
        outgrown = lacking.outgrown(lacking.complaints(summary.runs))
        if any(WITHOUT_EXPERTS in run.traits for run in summary.runs):
            outgrown.add("transformers")
        later = later_releases(report, chosen, used, outgrown)
        if not later and first.status_apart_from_gradients == Status.SOUND:
            later = deepspeed_of_the_day(report, first.told, used)
        if later and self._again("the reporter may have had a later release", later):
            self.add_what_lacks()
            self._prefer_a_verdict(first)

    def try_earlier_releases(self, report: Path | None) -> None:
        """The release that took the place of the report's own may be the one with the fix."""
        summary, used, chosen = first = self.counted
        if not summary.posted or summary.shared_error:
            return
        before, earlier = self._overrides, earlier_releases(report, chosen, used)
        is_tried = earlier and self._again("a release after the report's may have the fix", earlier)
        if is_tried and not self.counted.summary.shared_error:
            self._say("the report's error did not come there either, so the first verdict stands")
            self.counted, self._overrides = first, before

    def look_past_known_bugs(self, report: Path | None) -> None:
        """Known bugs in versions that were only guessed may stand in front of the reporter's."""
        first = self.counted
        while past := self._ways_past(report):
            if not self._again("that bug is in a version that the report does not give", past):
                break
            self.add_what_lacks()
        has_fault = self.counted.status_apart_from_gradients == Status.FAULT
        # A bug of the CPU alone was no verdict, so any that lies behind it counts.
        failures = (run.verdict.failure for run in first.summary.runs)
        is_of_cpu = all(each.excuse == CPU_BUG for each in failures if each)
        has_verdict = is_of_cpu and first.status == Status.NO_VERDICT != self.counted.status
        if self.counted is not first and (past or not (has_fault or has_verdict)):
            self._say("no other fault lies behind it, so the first verdict stands")
            self.counted = first

    def _ways_past(self, report: Path | None) -> list[str]:
        """This ends, as each package is chosen at most once."""
        if self.counted.summary.shared_error:  # The reporter did not get past it either.
            return []
        failures = filter(None, (run.verdict.failure for run in self.counted.summary.runs))
        ways = sorted({each.way_past for each in failures if each.way_past})
        return [each for each in ways if is_guessed(report, self.counted.told, each)]

    def _again(self, reason: str, more: list[str]) -> bool:
        bounded = {Requirement(each).name for each in more} - self._given
        overrides = [*(each for each in self._overrides if each not in bounded), *more]
        return self._build(f"{reason}, so next is {', '.join(more)}", overrides)

    def _build(self, why: str, overrides: list[str]) -> bool:
        try:
            self._repeat(why, overrides, self._extent)
        except BuildError as error:
            self._say(f"that cannot be built, so the verdict above stands: {error}")
            return False
        self._overrides = overrides
        return True

    def _repeat(self, why: str, overrides: list[str], extent: Extent) -> None:
        self._say(f"\n{why}")
        runs = self.counted.summary.runs
        for folder in (each for run in runs for each in run.made if each.is_dir()):
            self._say(f"{folder} is moved to {move_aside(folder, '-earlier').name}")
        self.counted = self.last = self._attempt(overrides, extent)
