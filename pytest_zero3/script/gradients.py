"""Holds the gradients that ZeRO gave its optimizer to the mean of those that backward computed.

The ranks send sketches of both. A sketch is linear, so it can be summed and compared as the
gradient itself would be.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
from numpy.linalg import lstsq, norm

from pytest_zero3.weights.findings import Finding, Tally
from pytest_zero3.world.messages import GradientsGiven, Sketches
from pytest_zero3.world.records import RankRecord

#: The length of a sketch, and how many of an engine's steps are checked.
BUCKETS, MOST_STEPS = 32, 10

ONLY_LAST = "only the last micro-batch of a step reached the optimizer"
FIRST_LOST = "the first micro-batch of a step was dropped"
MIDDLE_LOST = "the middle micro-batches of a step were dropped"
EARLY_LOST = "a parameter that a step's last micro-batch skipped lost its gradient"
OVERWRITTEN = "a parameter that got several gradients in one backward kept only the last"
ALL_LOST = "gradients were dropped, and the optimizer got zeros"
OLD_GRADIENT = "an earlier step's gradient was applied again"
NOT_AVERAGED = "each rank stepped with its own gradient, and not the mean of all ranks'"
NOT_CLIPPED = "gradients were not clipped"
WRONG_SCALE = "gradients have the wrong scale"
EXPERTS_SCALE = "the experts' gradients have another scale than the rest"
SET_MISCLIPPED = "gradients that the script set were not clipped by their own norm"
_UNEXPLAINED = "the optimizer got other gradients than backward computed"
#: By which of the first, the middle and the last micro-batches are kept.
_KEPT = {
    (1, 1, 1): "",
    (0, 0, 1): ONLY_LAST,
    (1, 0, 1): MIDDLE_LOST,
    (0, 1, 1): FIRST_LOST,
    (1, 1, 0): "the last micro-batch of a step was dropped",
    (1, 0, 0): "only the first micro-batch of a step reached the optimizer",
}
#: Eight roundings of bf16, as a share of the lengths of all that was summed.
_ROUNDING = 2**-5
#: With more of `GradientsGiven`'s drift, as in over 131 micro-batches of bf16, any gradient fits.
_MOST_DRIFT = 2**-3
#: The smallest fp16. Each term of a sum may be off by so much.
_UNDERFLOW = 2**-24
_SCALE_TOLERANCE = 0.1
#: Fewer numbers than this would fit any mistake.
_ENOUGH = 8


@dataclass(frozen=True)
class Gradients:
    """What the check of a run's gradients covered and found. With no steps, it was not made."""

    steps: int = 0
    tensors: int = 0
    findings: tuple[Finding, ...] = ()


class _Gradient(NamedTuple):
    """One parameter's sketches in one step, over all ranks."""

    size: int
    #: The mean over the ranks, for the first, the middle and the last micro-batches. What the
    #: script has set takes the place of all three.
    computed: Any
    #: See `Sketches`.
    early: Any
    #: What it would be if no rank had heard from another.
    own: Any
    given: Any
    #: The last that the optimizer got before this step, but for zeros.
    old: Any
    #: How far rounding can put it from the mean.
    allowance: float
    is_expert: bool

    @property
    def mean(self) -> Any:
        return self.computed.sum(axis=0)

    @property
    def is_clear(self) -> bool:
        """Whether it has a direction that rounding cannot hide."""
        return self.size >= _ENOUGH and bool(norm(self.mean) > 4 * self.allowance)

    def is_given(self, factor: float) -> bool:
        return bool(norm(self.given - factor * self.mean) <= factor * self.allowance)


def _tensors(events: Sequence[GradientsGiven]) -> dict[str, list[Sketches]]:
    found = defaultdict(list)
    for name, part in (item for each in events for item in each["tensors"].items()):
        found[name].append(part)
    return found


def _gradients(events: Sequence[GradientsGiven], old: dict[str, Any]) -> dict[str, _Gradient]:
    """Those of which each element is on just one rank, unlike one under MiCS."""
    found, rounding = {}, _ROUNDING + events[0]["drift"]
    for name, parts in _tensors(events).items():
        size, holders = parts[0]["size"], parts[0]["holders"] or len(events)
        if len(parts) != holders or not 0 < size == sum(each["held"] for each in parts):
            continue
        # An expert's backward has summed over the ranks whose tokens it got.
        computed = numpy.array([each["computed"] for each in parts]) / len(events)
        early = numpy.sum([each["early"] for each in parts], axis=0) / len(events)
        own = numpy.sum([each["own"] for each in parts], axis=0)
        if set_by_script := [each["set"] for each in parts if each["set"]]:
            if len(set_by_script) < holders:
                continue
            computed = numpy.zeros_like(computed)
            computed[:, -1], early, own = set_by_script, early * 0, numpy.sum(set_by_script, axis=0)
        summed = norm(computed, axis=2).sum()
        found[name] = _Gradient(
            size,
            computed.sum(axis=0),
            early,
            own,
            numpy.sum([each["given"] for each in parts], axis=0),
            old.get(name, numpy.zeros(BUCKETS)),
            rounding * summed + _UNDERFLOW * math.sqrt(size) * computed[..., 0].size,
            is_expert=holders < len(events),
        )
    return found


def _common_factor(gradients: Sequence[_Gradient]) -> float | None:
    """What unscaling and clipping have multiplied by, going by the gradients that point right."""
    factors = [
        factor
        for each in gradients
        if each.is_clear
        if (factor := each.given @ each.mean / (each.mean @ each.mean)) > 0
        if each.is_given(factor)
    ]
    return float(numpy.median(factors)) if factors else None


def _misfit(wrong: Sequence[_Gradient], kept: Sequence[Any], has_old: bool) -> float:
    """The worst error, over its allowance, of the best sum of ``kept`` and the old gradients."""
    terms = [numpy.array(kept), *([numpy.array([each.old for each in wrong])] * has_old)]
    given = numpy.array([each.given for each in wrong])
    weights = numpy.array([[1 / each.allowance] for each in wrong])
    columns = numpy.stack([(each * weights).ravel() for each in terms], axis=1)
    factors = lstsq(columns, (given * weights).ravel(), rcond=None)[0]
    fitted = [factor * each for factor, each in zip(factors, terms, strict=True)]
    allowed = factors[0] / weights.ravel() + _ROUNDING * norm(fitted[-1], axis=1) * has_old
    if min(factors) < 0 or not allowed.all():
        return math.inf
    return float((norm(given - sum(fitted), axis=1) / allowed).max())


def _mistake(wrong: Sequence[_Gradient]) -> str:
    """The simplest that gives these gradients."""
    if sum(each.size for each in wrong) < _ENOUGH:
        return _UNEXPLAINED
    guesses = {text: [kept @ each.computed for each in wrong] for kept, text in _KEPT.items()}
    guesses[NOT_AVERAGED] = [each.own for each in wrong]
    guesses[OVERWRITTEN] = [each.mean - each.early for each in wrong]
    for has_old in (False, True):
        misfits = {text: _misfit(wrong, kept, has_old) for text, kept in guesses.items()}
        if misfits[best := min(misfits, key=misfits.__getitem__)] <= 1:
            return ", and ".join(filter(None, [best, OLD_GRADIENT * has_old])) or WRONG_SCALE
    return _UNEXPLAINED


def _scale_fault(events: Sequence[GradientsGiven], factor: float) -> str | None:
    """A message and, after a colon, what was measured."""
    scale, clip = events[0]["scale"], events[0]["clip"]
    if not scale or any(each["scale"] != scale for each in events):
        return None
    length = math.sqrt(sum(t["squares"] for each in events for t in each["tensors"].values()))
    wanted = min(1 / scale, clip * factor / length) if clip else 1 / scale
    if math.isclose(factor, wanted, rel_tol=_SCALE_TOLERANCE):
        return None
    amount = f"{factor / wanted:.3g} times the right length"
    if clip and any(t["set"] for each in events for t in each["tensors"].values()):
        return f"{SET_MISCLIPPED}: {amount}"
    if math.isclose(factor, 1 / scale, rel_tol=_SCALE_TOLERANCE):
        return f"{NOT_CLIPPED}: a norm of {length:.3g} with gradient_clipping at {clip:g}"
    return f"{WRONG_SCALE}: {amount}"


def _steps(ranks: Sequence[RankRecord]) -> Iterator[list[GradientsGiven]]:
    """The steps that every rank reported, in order, with no NaN or infinity."""
    steps = defaultdict(list)
    for event in itertools.chain.from_iterable(each.events for each in ranks):
        if event["kind"] == "gradients" and event["drift"] <= _MOST_DRIFT:
            steps[event["engine"], event["step"]].append(event)
    for _, events in sorted(steps.items()):
        sketches = [t for each in events for t in each["tensors"].values()]
        numbers = ([*t["computed"], t["given"]] for t in sketches)
        if len(events) == len(ranks) and all(numpy.isfinite(each).all() for each in numbers):
            yield events


def _faults(events: Sequence[GradientsGiven], gradients: dict[str, _Gradient]) -> dict[str, str]:
    """A message for each wrong gradient of one step, or for all if their common scale is wrong."""
    shared = [each for each in gradients.values() if not each.is_expert]
    factor = _common_factor(shared) or _common_factor(list(gradients.values()))
    wrong = {
        k: v for k, v in gradients.items() if (not v.is_given(factor) if factor else v.is_clear)
    }
    if not wrong:
        is_all = len(gradients) == len(_tensors(events))
        message = _scale_fault(events, factor) if factor and is_all else None
        return dict.fromkeys(gradients, message) if message else {}
    others = [each for each in wrong.values() if each.given.any()]
    mistake = _mistake(others)
    if mistake == WRONG_SCALE and all(each.is_expert for each in others):
        mistake = EXPERTS_SCALE
    return {
        name: mistake if each.given.any() else ALL_LOST if each.computed[-1].any() else EARLY_LOST
        for name, each in wrong.items()
    }


def check(ranks: Sequence[RankRecord]) -> Gradients:
    """What no common mistake explains is a warning, as it may be the script's doing."""
    tally, count, names = Tally(), 0, set[str]()
    old: dict[int, dict[str, Any]] = defaultdict(dict)
    for events in _steps(ranks):
        earlier = old[events[0]["engine"]]
        gradients = _gradients(events, earlier)
        earlier.update({name: each.given for name, each in gradients.items() if each.given.any()})
        count, names = count + bool(gradients), names | gradients.keys()
        for name, fault in _faults(events, gradients).items():
            message, _, amount = fault.partition(": ")
            where = f"in step {events[0]['step'] + 1}"
            tally.add("wrong-gradients", name, message, found=f"{amount} {where}".lstrip())
    return Gradients(count, len(names), tuple(map(_tidy, tally.findings())))


def _tidy(found: Finding) -> Finding:
    found = replace(found, keys=tuple(dict.fromkeys(found.keys)))
    if found.message != _UNEXPLAINED:
        return found
    cause = "ZeRO summed them wrongly, or the script changes gradients in a way that was not seen"
    return replace(found, severity="warning", cause=cause)
