"""How a script ended, what was adapted for it, and what it saved."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_zero3.adapt.guard import Guard
from pytest_zero3.adapt.ledger import Ledger
from pytest_zero3.adapt.plan import Plan
from pytest_zero3.errors import Zero3Error
from pytest_zero3.frameworks.engines import EngineFacts, mismatch
from pytest_zero3.repro.saved import SavedWeights, judge
from pytest_zero3.repro.written import Writes
from pytest_zero3.weights import WeightsError
from pytest_zero3.weights.findings import finding, has_error
from pytest_zero3.weights.render import render
from pytest_zero3.world import explain
from pytest_zero3.world.processes import describe_exit
from pytest_zero3.world.records import JobResult, RankRecord, name_ranks
from pytest_zero3.world.wire import Message

_SHOWN_LINES = 40
_SHOWN_REFUSALS = 20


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
    _writes: Writes | None = field(default=None, repr=False, compare=False)
    #: Why whole weights would prove nothing about ZeRO, if so.
    _doubt: str | None = field(default=None, repr=False, compare=False)
    _was_refused: bool = field(default=False, repr=False, compare=False)

    @cached_property
    def saved(self) -> tuple[SavedWeights, ...]:
        """Every set of weights that the script wrote, with its findings."""
        return tuple(judge(self._writes)) if self._writes else ()

    def assert_sound(self) -> None:
        """Fail unless the script ran to its end under ZeRO and saved weights, all of them whole."""
        __tracebackhide__ = True
        if self.failure:
            raise AssertionError(self.failure)
        findings = [each for saved in self.saved for each in saved.findings]
        if not self.saved:
            findings = [finding("nothing-saved", "the script saved no weights")]
        if has_error(findings):
            raise WeightsError(findings)
        for saved in self.saved:
            if saved.problem:
                raise Zero3Error(saved.problem)
        if self._doubt:
            raise Zero3Error(f"no verdict: {self._doubt}")
        if findings:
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


def _cause(record: RankRecord) -> str:
    if record.raised:
        return f"raised {record.raised['type']}: {record.raised['message']}"
    if record.stopped_by:
        return f"was stopped by {record.stopped_by}"
    if record.killed or record.status is None:
        return "ended by the controller"
    return describe_exit(record.status)


def _tail(record: RankRecord) -> str:
    lines = (record.text("stderr") or record.text("stdout")).splitlines()
    return "\n".join(["", *lines[-_SHOWN_LINES:]])


def _is_echo(record: RankRecord) -> bool:
    return bool(record.raised and record.raised["echo"])


def events(result: JobResult, kind: str) -> list[Message]:
    return [each for record in result.ranks for each in record.events if each["event"] == kind]


def engines_of(result: JobResult) -> list[tuple[EngineFacts, dict[str, Any]]]:
    """The engines that rank 0 built, each with the config that it ran with."""
    built = (each for each in result.ranks[0].events if each["event"] == "engine")
    return [(EngineFacts(*each["facts"]), each["config"]) for each in built]


def conclude(job: Message, result: JobResult) -> LaunchResult:
    plan = Plan(**job["plan"])
    writes = Writes(result, plan, Path(job["tmp"]))
    ledger = Ledger(plan.scratch)
    if plan.tiny:
        Guard(ledger, job["cwd"]).stamp()
    adaptations = tuple(dict.fromkeys(each["text"] for each in events(result, "adapted")))
    ending = _ending(Path(job["argv"][0]).name, result)
    if refusals := ledger.refusals():
        unsaid = [text for text in refusals if text not in (ending.failure or "")]
        if len(unsaid) > _SHOWN_REFUSALS:
            unsaid[_SHOWN_REFUSALS:] = [f"and {len(unsaid) - _SHOWN_REFUSALS} more such changes"]
        ending = replace(ending, failure="\n".join(filter(None, [*unsaid, ending.failure])))
    return replace(
        ending,
        adaptations=adaptations,
        _writes=writes,
        _doubt=_doubt(plan.stage, result),
        _was_refused=bool(refusals),
    )


def _doubt(stage: int | None, result: JobResult) -> str | None:
    if not (built := [facts for facts, _ in engines_of(result)]):
        return "DeepSpeed never ran; give --config or --zero-stage"
    stage = built[0].stage if stage is None else stage
    problems = [mismatch(facts, stage, len(result.ranks)) for facts in built]
    return problems[0] if all(problems) else None


def _ending(name: str, result: JobResult) -> LaunchResult:
    ranks = tuple(
        RankResult(
            record.rank,
            -9 if record.status is None else record.status,
            record.text("stdout"),
            record.text("stderr"),
        )
        for record in result.ranks
    )
    failed = [record for record in result.ranks if ranks[record.rank].returncode]
    failed.sort(key=lambda record: (_is_echo(record), record.trouble_time or float("inf")))
    if not failed and not result.fault:
        return LaunchResult(ranks, 0, None, False)
    if result.fault:
        lines, shown = [f"{name}: {result.fault.text}"], failed
    else:
        shown = [record for record in failed if _cause(record) == _cause(failed[0])]
        lines = [f"{name}: {name_ranks(record.rank for record in shown)} {_cause(failed[0])}"]
        lines += explain.fold(
            (record for record in result.ranks if record not in shown),
            lambda record: "lost the connection, an echo" if _is_echo(record) else _cause(record),
        )
        if _is_echo(failed[0]):
            lines.append(explain.ONE_SIDED_ADVICE)
        shown = shown[:1]
    lines += [f"\noutput of {text}" for text in explain.fold(filter(_tail, shown), _tail)]
    timed_out = bool(result.fault and result.fault.type == "Timeout")
    status = ranks[failed[0].rank].returncode if failed else 1
    return LaunchResult(ranks, status, "\n".join(lines), timed_out)
