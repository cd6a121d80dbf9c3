"""Calls each release or commit good, bad or unknown. Each is probed at most once, and logged."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Protocol

from pytest_zero3.bisect.ends import Candidate, Ends, id_of, name_of
from pytest_zero3.bisect.log import Log
from pytest_zero3.bisect.repository import Commit
from pytest_zero3.bisect.result import Probe
from pytest_zero3.bisect.verdict import Label, Observation, Regression, disagreement
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console
from pytest_zero3.output.text import first_line, plural
from pytest_zero3.stacks.spec import BuildError, NetworkError


class Classify(Protocol):
    def __call__(self, candidate: Candidate, steps_left: int | None = None) -> Label: ...


class Classifier:
    """Classifies candidates. Call `check_ends` first, which learns what the fault looks like.

    ``run`` probes one candidate. A candidate is good after ``repeat`` passes. Where ``pattern`` is
    given, it decides whether a failure is the fault.
    """

    def __init__(
        self,
        package: str,
        run: Callable[[Candidate], Observation],
        log: Log,
        console: Console,
        repeat: int = 1,
        pattern: re.Pattern[str] | None = None,
    ) -> None:
        self._package, self._run, self._log, self._console = package, run, log, console
        self._repeat, self._pattern = repeat, pattern
        self._fault: Regression | None = None
        self._verdicts: dict[str, Label] = {}
        self._offline = False
        self.probes: list[Probe] = []

    def check_ends(self, ends: Ends) -> Regression:
        good = list(self._end_runs(ends.good, "good"))
        bad = []
        for run in self._end_runs(ends.bad, "bad"):
            bad.append(run)
            if fault := Regression.between(good, run, self._pattern):
                self._fault = fault
                self._conclude(ends.good, "good", "", good)
                self._conclude(ends.bad, "bad", str(next(iter(fault.tests.values()))), bad)
                return fault
        raise disagreement(self._package, (name_of(ends.good), name_of(ends.bad)), good, bad[-1])

    def __call__(self, candidate: Candidate, steps_left: int | None = None) -> Label:
        """Classify a candidate: bad once the fault shows, and good only if every run passes."""
        assert self._fault
        if known := self._verdicts.get(id_of(candidate)):
            return known
        result: tuple[Label, str] = ("good", "")
        runs = []
        for run in self._runs(candidate):
            runs.append(run)
            verdict, reason = self._fault.classify(run)
            if verdict != "good":
                result = verdict, reason
            if verdict == "bad" or run.problem:
                break
        self._conclude(candidate, *result, runs, steps_left)
        return result[0]

    def _end_runs(self, candidate: Candidate, end: str) -> Iterator[Observation]:
        for run in self._runs(candidate):
            if run.problem:
                error = NetworkError if self._offline else Zero3Error
                raise error(f"the {end} end {name_of(candidate)} has no verdict: {run.problem}")
            yield run

    def _runs(self, candidate: Candidate) -> Iterator[Observation]:
        earlier = self._log.earlier.get(id_of(candidate), [])[: self._repeat]
        yield from earlier
        for number in range(len(earlier) + 1, self._repeat + 1):
            turn = f", run {number} of {self._repeat}" if self._repeat > 1 else ""
            self._console.subject = f"{self._package} {name_of(candidate)}{turn}"
            try:
                run = self._run(candidate)
            except BuildError as error:
                # One failed download may be that file's fault. Two in a row are the network's.
                if self._offline and isinstance(error, NetworkError):
                    raise
                self._offline = isinstance(error, NetworkError)
                # Not logged: it costs little to try again, and may work then.
                run = Observation(problem=f"could not build: {error}")
            else:
                self._offline = False
                self._log.add(id_of(candidate), run)
            yield run

    def _conclude(
        self,
        candidate: Candidate,
        verdict: Label,
        reason: str,
        runs: list[Observation],
        steps_left: int | None = None,
    ) -> None:
        probe = Probe(
            kind="commit" if isinstance(candidate, Commit) else "release",
            id=id_of(candidate),
            verdict=verdict,
            reason=reason,
            runs=len(runs),
            imported=runs[-1].imported,
            forced=runs[-1].forced,
            seconds=round(sum(run.seconds for run in runs), 1),
            resumed=len(self._log.earlier.get(id_of(candidate), [])) >= len(runs),
        )
        self.probes.append(probe)
        self._verdicts[probe.id] = verdict
        facts = ["from the log" if probe.resumed else f"{probe.seconds:.0f} s"]
        if steps_left:
            facts.append(f"about {plural(steps_left, 'step')} left")
        self._console.say(f"{verdict:<7} {self._package} {probe.name} ({', '.join(facts)})")
        if reason:
            self._console.say(f"        {first_line(reason, 300)}")
        if probe.forced:
            self._console.say(f"        forced {', '.join(probe.forced)}")
