"""How far from the reference rounding can put a run, and what to say of one that is further."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from pytest_zero3.errors import Zero3Error
from pytest_zero3.parity import reference
from pytest_zero3.parity.reference import Mistake, Parameters
from pytest_zero3.parity.training import Training

#: A jittered run is one sample of the noise, so another may be a few times as far.
_SAMPLES_DIFFER_BY = 4
#: Adam turns a gradient that nearly cancels into a whole step either way, in some samples only.
_SAMPLES_BEFORE_FAILING = 8
#: Halving the gradient gives an error near 0.5. A check that is to see that must allow less.
_LOOSEST = 0.25
_NAMES_SHOWN = 4


class Parity(NamedTuple):
    """Two distances from plain torch's weights, each over the distance that those moved."""

    #: That of the ZeRO run, on its furthest rank.
    error: float
    #: The most that rounding explains.
    tolerance: float


class ParityError(AssertionError):
    """ZeRO trained to other weights than plain torch did."""


def _distances(ours: Parameters, theirs: Parameters) -> dict[str, float]:
    found = {name: float((ours[name] - theirs[name]).norm()) for name in theirs}
    return {name: math.inf if math.isnan(each) else each for name, each in found.items()}


def _distance(ours: Parameters, theirs: Parameters) -> float:
    return math.hypot(*_distances(ours, theirs).values())


class Yardstick:
    """The reference's weights, how far they moved, and how far off rounding alone can be."""

    def __init__(self, training: Training, mistakes: tuple[Mistake, ...] = ()) -> None:
        __tracebackhide__ = True
        self._training, self._mistakes = training, mistakes
        self._start = reference.parameters_of(training.model())
        self._weights = reference.train(training, mistakes)
        self._moved = _distance(self._weights, self._start)

    def error(self, found: Parameters) -> float:
        return _distance(found, self._weights) / self._moved

    def _tolerance(self, samples: int = 1) -> float:
        """The rounding of the stored weights and of the gradients' sum, and what it grows to."""
        training, moves = self._training, _distances(self._weights, self._start)
        size = math.hypot(*(float(self._weights[name].norm()) for name in moves if moves[name]))
        terms = training.accumulation * torch.distributed.get_world_size()
        direct = torch.finfo(training.dtype).eps / 2 * (size / self._moved + terms)
        jittered = (reference.train(training, self._mistakes, seed) for seed in range(samples))
        return direct + _SAMPLES_DIFFER_BY * max(map(self.error, jittered))

    def tolerance(self, samples: int = 1) -> float:
        """Raises where a comparison with this reference would prove nothing."""
        __tracebackhide__ = True
        if not self._moved:
            raise Zero3Error(
                "plain torch changed no weight, so there is nothing to compare; "
                "check the learning rate and the loss"
            )
        if math.isinf(self._moved):
            raise Zero3Error("training diverges with plain torch too; lower the learning rate")
        if (tolerance := self._tolerance(samples)) > _LOOSEST:
            raise Zero3Error(
                f"rounding could explain {tolerance:.2g} of plain torch's move, so a fault would "
                "pass; use fp32 or another learning rate, and draw random data from torch only"
            )
        return tolerance

    def reconsider(self, parity: Parity) -> Parity:
        """Measure the noise more carefully where that could change the verdict."""
        __tracebackhide__ = True
        if parity.tolerance < parity.error <= _LOOSEST:
            return Parity(parity.error, self.tolerance(_SAMPLES_BEFORE_FAILING))
        return parity

    def _matches(self, found: Parameters) -> bool:
        if not 0 < self._moved < math.inf or (error := self.error(found)) > _LOOSEST:
            return False
        return error <= self._tolerance()

    def _explanation(self, found: Parameters) -> tuple[Mistake, ...]:
        """The one mistake, or else the two, with which plain torch ends at these weights."""
        relevant = [
            each
            for each in Mistake
            if _distance(reference.train(self._training, [each]), self._weights)
        ]
        for count in (1, 2):
            tried = [
                (other.error(found), mistakes)
                for mistakes in itertools.combinations(relevant, count)
                if (other := Yardstick(self._training, mistakes))._matches(found)
            ]
            if tried:
                return min(tried, key=lambda each: each[0])[1]
        return ()

    def describe(self, found: Parameters, parity: Parity) -> str:
        distances = _distances(found, self._weights)
        beyond = parity.tolerance * self._moved / math.sqrt(len(distances))
        furthest = sorted(distances, key=lambda name: -distances[name])
        shown = [
            f"{name} {distances[name] / self._moved:.2g}"
            for name in furthest[:_NAMES_SHOWN]
            if distances[name] > beyond
        ]
        lines = [
            f"the weights are off by {parity.error:.2g} of the distance that plain torch moved "
            f"them, and rounding explains {parity.tolerance:.1e}",
            f"ZeRO moved them {_distance(found, self._start) / self._moved:.2f} times as far",
            f"furthest off: {', '.join(shown)}",
        ]
        if mistakes := self._explanation(found):
            how = ", and ".join(each.value for each in mistakes)
            lines.append(f"plain torch gives the same weights if it {how}")
        else:
            lines.append("no common mistake gives these weights")
        return "\n".join(lines)
