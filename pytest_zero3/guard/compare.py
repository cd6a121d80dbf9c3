"""Holds saved values to those of one rank, a stretch at a time, and words what the ranks found."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from pytest_zero3.errors import Zero3Error
from pytest_zero3.guard.live import Live
from pytest_zero3.weights import partitions
from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.checker import Checker, CheckResult
from pytest_zero3.weights.checks.keys import Pairs
from pytest_zero3.weights.checks.scan import dense
from pytest_zero3.weights.checks.values import Tolerance, cast, difference, with_rounding
from pytest_zero3.weights.findings import Finding, Tally
from pytest_zero3.weights.references import Reference
from pytest_zero3.weights.stored import Stored
from pytest_zero3.weights.streaming import STRETCH, same_bits, stretches

if TYPE_CHECKING:
    from torch import Tensor


class Mismatch(TypedDict):
    """The first stretch of one tensor in which a rank found other values than its own."""

    code: str
    message: str | None
    expected: str | None
    found: str | None
    #: How many ranks judge this tensor, and whether each has a slice of it or a copy of its own.
    judges: int
    is_buffer: bool


class RankReport(TypedDict):
    """What one rank found in one set of weights."""

    findings: list[dict[str, Any]]
    mismatches: dict[str, Mismatch]
    #: The saved keys whose values no rank can judge.
    unverified: list[str]


def report(findings: Iterable[Finding] = ()) -> RankReport:
    return {"findings": [asdict(each) for each in findings], "mismatches": {}, "unverified": []}


@dataclass
class Comparison:
    """One rank's look at one set of weights. The checker pairs the keys, and this the values."""

    live: Live
    #: This rank's place among those that share out the tensors which every rank has whole.
    place: int = 0
    sharers: int = 1
    found: RankReport = field(default_factory=report)
    #: For each partitioned tensor: the set of weights as loaded, its key there, and the live key.
    partitioned: list[tuple[Weights, str, str]] = field(default_factory=list)

    def checker(self, reference: Reference) -> Checker:
        return Checker(reference, Tolerance(), offers_rescue=False, compare_pairs=self._compare)

    def take(self, result: CheckResult) -> None:
        if result.error:
            raise result.error
        self.found["findings"] += report(result.findings)["findings"]

    def _compare(self, saved: Weights, truth: Weights, pairs: Pairs) -> list[Finding]:
        seen = set()
        for key, name in pairs:
            whole, size = truth.load(name), saved.specs[key].numel
            own = self.live.key_of(whole)
            # Tied names that a file stores once need one look.
            identity = saved.ties.get(key, key), self.live.whole.ties.get(own or "", name)
            if not size or identity in seen:
                continue
            seen.add(identity)
            if own in self.live.manifest.regions and own:
                self.partitioned.append((saved, key, own))
                self._compare_partition(saved, key, own)
            elif whole.is_meta:
                self.found["unverified"].append(key)
            else:
                self._compare_whole(saved, key, dense(whole), own, name in truth.computed)
        return []

    def _compare_partition(self, saved: Weights, key: str, own: str) -> None:
        parameter = self.live.tensors[own]
        start, stop = partitions.own_region(own, parameter)
        judges = sum(each.stop > each.start for each in self.live.manifest.regions[own])
        values = partitions.local_values(parameter).view(-1)
        covered = self._hold(saved, key, values, start, start, stop, judges)
        if covered < stop - start and key not in self.found["mismatches"]:
            raise Zero3Error(
                f"{key!r} is partitioned in another way in the files than in the model"
            )

    def _compare_whole(
        self, saved: Weights, key: str, whole: Tensor, own: str | None, is_computed: bool
    ) -> None:
        if own in self.live.buffers:  # It may differ by rank, and the file may hold any rank's.
            self._hold(saved, key, whole.reshape(-1), 0, 0, whole.numel(), self.sharers)
            if key in self.found["mismatches"]:
                self.found["mismatches"][key]["is_buffer"] = True
            return
        start, stop = partitions.equal_regions(whole.numel(), self.sharers)[self.place]
        tolerance = with_rounding(Tolerance(), whole) if is_computed else Tolerance()
        self._hold(saved, key, whole.reshape(-1), 0, start, stop, 0, tolerance)

    def _hold(
        self,
        saved: Weights,
        key: str,
        values: Tensor,
        offset: int,
        start: int,
        stop: int,
        judges: int,
        tolerance: Tolerance | None = None,
    ) -> int:
        """Compare from ``start`` to ``stop``, where ``values`` start at ``offset``.

        Returns how many values the files had there.
        """
        covered = 0
        for place, stretch in stretches(saved, key, start, stop):
            found = stretch.tensor()
            expected = values[place - offset : place - offset + len(found)].cpu()
            covered += len(found)
            if _is_same(found, expected):
                continue
            if wrong := difference(key, found, expected, tolerance or Tolerance(), None):
                self.found["mismatches"][key] = {
                    "code": wrong.code,
                    "message": wrong.message,
                    "expected": wrong.expected.partition(" at [")[0],
                    "found": f"{wrong.found.partition(' (')[0]} in values {place:,} to "
                    f"{place + len(found):,}",
                    "judges": judges,
                    "is_buffer": False,
                }
                break
        return covered


def _is_same(found: Tensor, expected: Tensor) -> bool:
    dtypes = Spec.of(found).dtype, Spec.of(expected).dtype
    narrow = cast(expected, *dtypes)
    # A cast to float16 that overflowed is no longer the model's value.
    may_overflow = narrow.dtype != expected.dtype and dtypes[0] == "float16"
    return same_bits(cast(found, *dtypes), narrow) and not (may_overflow and narrow.isinf().any())


def digest(parts: Iterable[Tensor], saved: str, live: str) -> int:
    """The checksum of some values, after the cast between a file's dtype and the model's."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(Stored.of(cast(part.cpu(), saved, live)).data.data, checksum)
    return checksum


def own_stretches(live: Live, key: str) -> Iterator[Tensor]:
    start, stop = partitions.own_region(key, live.tensors[key])
    yield from partitions.local_values(live.tensors[key]).view(-1)[: stop - start].split(STRETCH)


def as_findings(reports: Sequence[RankReport], path: str) -> list[Finding]:
    """Merge the ranks' reports on one set of weights, which are in order of rank."""
    findings = [from_json(each) for one in reports for each in one["findings"]]
    wrong: dict[str, dict[int, Mismatch]] = {}
    for rank, one in enumerate(reports):
        for key, mismatch in one["mismatches"].items():
            wrong.setdefault(key, {})[rank] = mismatch
    tally = Tally()
    for key, ranks in wrong.items():
        rank, first = next(iter(ranks.items()))
        code, message, is_some = first["code"], first["message"], len(ranks) < first["judges"]
        if is_some and first["is_buffer"]:
            continue
        if is_some:
            more = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
            code = "wrong-rank-slice"
            message = f"values are wrong only in the slice of rank {rank}{more} of {len(reports)}"
        tally.add(code, key, message, expected=first["expected"], found=first["found"], path=path)
    return list(dict.fromkeys(findings)) + tally.findings()


def from_json(fields: dict[str, Any]) -> Finding:
    return Finding(**{**fields, "keys": tuple(fields["keys"])})
