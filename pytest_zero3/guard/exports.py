"""Verifies a model or an adapter that one rank wrote.

A rank that sees the files reads its own region of each tensor. For a rank on another node's disk,
one that sees them takes checksums of its regions, and it takes those of its partitions.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, TypedDict

from pytest_zero3.guard.compare import (
    Comparison,
    RankReport,
    as_findings,
    digest,
    own_stretches,
    report,
)
from pytest_zero3.guard.live import Live
from pytest_zero3.guard.meeting import Meeting
from pytest_zero3.weights import partitions
from pytest_zero3.weights.checkpoint import Checkpoint
from pytest_zero3.weights.streaming import stretches


class SetOutcome(TypedDict):
    """The verdict on one set of weights."""

    findings: list[dict[str, Any]]
    unverified: list[str]


def outcome(reports: list[RankReport], path: str) -> SetOutcome:
    unverified = dict.fromkeys(key for each in reports for key in each["unverified"])
    findings = [asdict(each) for each in as_findings(reports, path)]
    return {"findings": findings, "unverified": list(unverified)}


class _Read(TypedDict):
    report: RankReport
    #: The saved key, the live key and the saved dtype of each partitioned tensor.
    wanted: list[tuple[str, str, str]]
    #: For some of the ranks that cannot read, the checksum of their region of each of those.
    digests: dict[str, list[int]]


def verify_export(
    meeting: Meeting,
    live: Live,
    export: Checkpoint | None,
    adapter: str | None,
    readers: list[int],
    path: str,
) -> SetOutcome:
    """``export`` is None on the ranks that are not among the ``readers``."""
    blind = [rank for rank in range(meeting.size) if rank not in readers]
    reads: list[_Read] = []

    def read() -> _Read:
        if export is None:
            return {"report": report(), "wanted": [], "digests": {}}
        place = readers.index(meeting.rank)
        look = Comparison(live, place, len(readers))
        checker = look.checker(live.for_exports)
        if result := checker.result(export, adapter, compare=True, needed=True):
            look.take(result)
        wanted = [(key, own, saved.specs[key].dtype) for saved, key, own in look.partitioned]
        if place:  # Every reader finds the same in the keys.
            look.found["findings"] = []
        digests = _digests_for(look, blind[place :: len(readers)])
        return {
            "report": look.found,
            "wanted": wanted if blind and not place else [],
            "digests": digests,
        }

    def keep(results: list[_Read]) -> list[tuple[str, str, str]]:
        reads.extend(results)
        return results[readers[0]]["wanted"]

    wanted = meeting.step(read, keep)

    def own_digests() -> list[int]:
        specs = live.manifest.specs
        due = wanted if export is None else []
        return [digest(own_stretches(live, own), dtype, specs[own].dtype) for _, own, dtype in due]

    def conclude(own: list[list[int]]) -> SetOutcome:
        for rank, in_files in (item for each in reads for item in each["digests"].items()):
            for (key, name, _), a, b in zip(wanted, in_files, own[int(rank)], strict=True):
                if a != b:
                    reads[int(rank)]["report"]["mismatches"][key] = {
                        "code": "wrong-values",
                        "message": None,
                        "expected": None,
                        "found": f"another checksum than that of rank {rank}'s partition",
                        "judges": sum(stop > start for start, stop in live.manifest.regions[name]),
                        "is_buffer": False,
                    }
        return outcome([each["report"] for each in reads], path)

    return meeting.step(own_digests, conclude)


def _digests_for(look: Comparison, ranks: list[int]) -> dict[str, list[int]]:
    digests: dict[str, list[int]] = {str(rank): [] for rank in ranks}
    for saved, key, own in look.partitioned:
        dtypes = saved.specs[key].dtype, look.live.manifest.specs[own].dtype
        for rank in ranks:
            region = partitions.region_of(look.live.tensors[own], rank)
            parts = (values.tensor() for _, values in stretches(saved, key, *region))
            digests[str(rank)].append(digest(parts, *dtypes))
    return digests
