"""The one verdict on a script: sound, a fault, or no verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.status import Status
from pytest_zero3.script.ending import Failure
from pytest_zero3.script.saved import SavedWeights
from pytest_zero3.weights import WeightsError
from pytest_zero3.weights.findings import finding, has_error


@dataclass(frozen=True)
class Verdict:
    status: Status
    #: One line for people.
    summary: str
    #: What ``assert_sound`` raises. None only for a sound run.
    error: Exception | None = None
    #: Where the script did not run to its end, why.
    failure: Failure | None = None


def decide(failure: Failure | None, saved: Sequence[SavedWeights], doubt: str | None) -> Verdict:
    """Reach the verdict. ``doubt`` is why whole weights would prove nothing about ZeRO, if so."""
    if failure:
        error = AssertionError(failure.text)
        if failure.could_not_run:
            return Verdict(Status.NO_VERDICT, "the script could not be run", error, failure)
        summary = "the script hung" if failure.type == "Timeout" else "the script crashed"
        return Verdict(Status.FAULT, summary, error, failure)
    if broken := sum(has_error(each.findings) for each in saved):
        findings = [found for each in saved for found in each.findings]
        summary = f"{broken} of {len(saved)} saved sets of weights broken"
        return Verdict(Status.FAULT, summary, WeightsError(findings))
    if not saved:
        nothing = WeightsError([finding("nothing-saved", "the script saved no weights")])
        return Verdict(Status.NO_VERDICT, "nothing was saved", nothing)
    if problem := next((each.problem for each in saved if each.problem), None):
        summary = "some of what was saved cannot be read"
        return Verdict(Status.NO_VERDICT, summary, Zero3Error(problem))
    if doubt:
        return Verdict(Status.NO_VERDICT, doubt, Zero3Error(f"no verdict: {doubt}"))
    return Verdict(Status.SOUND, "all that was saved is whole")
