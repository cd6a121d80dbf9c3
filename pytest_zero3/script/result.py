"""How a script ended, what was adapted for it, and what it saved."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_zero3.script.gradients import Gradients
from pytest_zero3.script.loaded import LoadedWeights
from pytest_zero3.script.saved import SavedWeights
from pytest_zero3.script.verdict import Evidence, Verdict, decide
from pytest_zero3.weights.render import render


@dataclass(frozen=True)
class RankResult:
    rank: int
    #: The exit status, or -N for signal N. A rank that the controller had to end has -9.
    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class LaunchResult:
    """How a script ended. It is also a sequence of its ``ranks``."""

    ranks: tuple[RankResult, ...]
    #: The exit status of the rank that failed first, or 0.
    returncode: int
    #: Why the launch failed, or None.
    failure: str | None
    timed_out: bool
    #: A sentence for each thing that was changed so that the script could run.
    adaptations: tuple[str, ...] = ()
    #: Every set of weights that the script wrote, with its findings.
    saved: tuple[SavedWeights, ...] = field(default=(), compare=False)
    _verdict: Verdict | None = field(default=None, repr=False, compare=False)
    #: Every twin that it loaded under ZeRO-3, with its findings.
    loaded: tuple[LoadedWeights, ...] = field(default=(), compare=False)
    #: Paragraphs on the cause of what went wrong or looks wrong, and on known bugs.
    advice: tuple[str, ...] = ()
    #: In a tiny run, what the check of its gradients covered and found.
    gradients: Gradients = field(default=Gradients(), compare=False)

    def assert_sound(self) -> None:
        """Fail unless the script ran to its end under ZeRO, and what it saved and loaded is whole.

        A script that trains must save something, unless it was launched with ``checks_itself``. In
        a tiny run, its optimizer must have got the gradients that backward computed.
        """
        __tracebackhide__ = True
        if self.failure:
            raise AssertionError(self.failure)
        if error := (self._verdict or decide(Evidence(None, self.saved))).error:
            raise error
        findings = [each for saved in self.saved for each in saved.findings]
        if findings := [*findings, *self.gradients.findings]:
            warnings.warn(render(findings), stacklevel=2)

    @property
    def stdout(self) -> str:
        """Every rank's standard output, in order of rank."""
        return "".join(rank.stdout for rank in self.ranks)

    @property
    def stderr(self) -> str:
        return "".join(rank.stderr for rank in self.ranks)

    def __getitem__(self, rank: int) -> RankResult:
        return self.ranks[rank]

    def __iter__(self) -> Iterator[RankResult]:
        return iter(self.ranks)

    def __len__(self) -> int:
        return len(self.ranks)
