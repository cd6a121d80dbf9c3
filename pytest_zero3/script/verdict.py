"""The one verdict on a script: sound, a fault, or no verdict."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.status import Status
from pytest_zero3.script.ending import UNLIKE_TENSORS, Failure
from pytest_zero3.script.gradients import Gradients
from pytest_zero3.script.left_out import LEFT_OUT
from pytest_zero3.script.loaded import LoadedWeights
from pytest_zero3.script.saved import SavedWeights
from pytest_zero3.script.ungathered import UNGATHERED
from pytest_zero3.weights import WeightsError
from pytest_zero3.weights.findings import finding, has_error

_ASSERTING = re.compile(r"/(deepspeed|accelerate|transformers|peft|trl|lightning|torch/nn)/")
#: What a rank leaves behind when it is ended in the middle of a save.
_CUT_SHORT = {"damaged-file", "missing-file", "index-mismatch"}
#: What a sound verdict says of these warnings.
_CAVEATS = {
    UNGATHERED: ", though with larger weights it would not be",
    LEFT_OUT: ", but some trained weights were not saved",
}


@dataclass(frozen=True)
class Evidence:
    """All that a verdict rests on."""

    failure: Failure | None
    saved: Sequence[SavedWeights]
    #: Why whole weights would prove nothing about ZeRO, if so.
    doubt: str | None = None
    loaded: Sequence[LoadedWeights] = ()
    trained: bool = False
    #: Whether the user said that the script's exit status is a verdict.
    checks_itself: bool = False
    #: Whether it showed placeholders, for which there is an explanation.
    looks_empty: bool = False
    #: Whether its weights become NaN or infinite at stage 0 too.
    diverges: bool = False
    gradients: Gradients = field(default_factory=Gradients)


@dataclass(frozen=True)
class Verdict:
    status: Status
    #: One line for people.
    summary: str
    #: What ``assert_sound`` raises. None only for a sound run.
    error: Exception | None = None
    #: Where the verdict is that the script did not run to its end, why.
    failure: Failure | None = None
    #: Where wrong gradients are the fault, the verdict on all else.
    otherwise: Verdict | None = None

    @property
    def apart_from_gradients(self) -> Verdict:
        """Many releases train wrongly under some config, which must not hide another bug."""
        return self.otherwise or self


def decide(evidence: Evidence) -> Verdict:
    verdict, findings = _on_ending_and_weights(evidence), evidence.gradients.findings
    if verdict.status == Status.SOUND and evidence.gradients.are_zero and not findings:
        return replace(verdict, summary=f"{verdict.summary}, but its gradients were all zero")
    if not findings or verdict.status == Status.FAULT or verdict.failure or evidence.doubt:
        return verdict
    if has_error(findings):
        summary = "it trained on wrong gradients"
        return Verdict(Status.FAULT, summary, WeightsError(findings), otherwise=verdict)
    return replace(verdict, summary=f"{verdict.summary}, but its gradients may be wrong")


def _on_ending_and_weights(evidence: Evidence) -> Verdict:
    failure, saved = evidence.failure, evidence.saved
    if failure and not failure.excuse:
        summary = {"Timeout": "the script hung"}.get(failure.type, "the script crashed")
        if UNLIKE_TENSORS in failure.text:
            summary = (
                "the ranks' collectives did not match, which on GPUs hangs or gives wrong values"
            )
        elif evidence.checks_itself and _is_own_check(failure):
            summary = "the script's own check failed"
        return Verdict(Status.FAULT, summary, AssertionError(failure.text), failure)
    if not (failure and failure.was_stopped) and (broken := _broken(evidence)):
        return broken
    if failure:
        return Verdict(
            Status.NO_VERDICT, str(failure.excuse), AssertionError(failure.text), failure
        )
    if problem := next((each.problem for each in saved if each.problem), None):
        summary = "some of what was saved cannot be read"
        return Verdict(Status.NO_VERDICT, summary, Zero3Error(problem))
    only_loads = evidence.loaded and not (evidence.trained or saved)
    if not (saved or evidence.checks_itself or only_loads):
        nothing = WeightsError([finding("nothing-saved", "the script saved no weights")])
        expected = ", and what looks empty is only partitioned" if evidence.looks_empty else ""
        doubt = f"; {evidence.doubt}" if evidence.doubt else ""
        return Verdict(Status.NO_VERDICT, f"nothing was saved{expected}{doubt}", nothing)
    if evidence.doubt:
        return Verdict(
            Status.NO_VERDICT, evidence.doubt, Zero3Error(f"no verdict: {evidence.doubt}")
        )
    passed = ["the script's own checks passed"] if evidence.checks_itself else []
    if saved:
        passed.append("all that was saved is whole")
        messages = {found.message for each in saved for found in each.findings}
        passed[-1] += "".join(text for message, text in _CAVEATS.items() if message in messages)
    elif only_loads:
        passed.append("all that was loaded is whole, and nothing was trained or saved")
    return Verdict(Status.SOUND, ", and ".join(passed))


def has_only_diverged(saved: Sequence[SavedWeights]) -> bool:
    """Whether NaN or infinity was saved, and nothing else is wrong."""
    errors = (found for each in saved for found in each.findings if has_error([found]))
    return {found.code for found in errors} == {"non-finite"}


def _is_own_check(failure: Failure) -> bool:
    """Not an assertion in a library that the script called."""
    is_library = failure.stack and _ASSERTING.search(failure.stack[-1][0])
    return failure.type in ("AssertionError", "WeightsError") and not is_library


def _broken(evidence: Evidence) -> Verdict | None:
    saved = [
        each
        for each in evidence.saved
        if has_error(f for f in each.findings if not (evidence.failure and f.code in _CUT_SHORT))
    ]
    wrong = [each for each in evidence.loaded if has_error(each.findings)]
    parts = [each.summary for each in wrong]
    if saved:
        parts.append(f"{len(saved)} of {len(evidence.saved)} saved sets of weights broken")
    findings = [found for each in wrong for found in each.findings]
    findings += [found for each in evidence.saved for found in each.findings]
    summary = "; ".join(dict.fromkeys(parts))
    if evidence.diverges and not wrong:
        summary = "the weights become NaN or infinite without ZeRO too"
        return Verdict(Status.NO_VERDICT, summary, WeightsError(findings))
    return Verdict(Status.FAULT, summary, WeightsError(findings)) if parts else None
