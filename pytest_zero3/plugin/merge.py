"""One pytest result from the reports of every rank."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_zero3.plugin import attached
from pytest_zero3.world import explain
from pytest_zero3.world.messages import Error, Report
from pytest_zero3.world.records import (
    PHASES,
    Fault,
    JobResult,
    RankRecord,
    Weight,
    name_ranks,
    weigh,
)

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


@dataclass
class PhaseOutcome:
    """The outcome of one phase on one rank, or a fault of the whole world, which has no record."""

    record: RankRecord | None
    report: pytest.TestReport
    weight: Weight
    error: Error | None
    #: Whether this is a death that came before any other rank's trouble, and so may be its cause.
    is_first_death: bool = False

    @property
    def order(self) -> tuple[object, ...]:
        """The outcome that sorts first leads. Which rank was quicker decides only for a death."""
        phase, rank = PHASES.index(self.report.when or ""), self.record.rank if self.record else 0
        is_death = bool(self.record and explain.death(self.record))
        return self.weight, not self.is_first_death, is_death, phase, rank

    @property
    def signature(self) -> object:
        """Equal for ranks that failed alike."""
        crash = getattr(self.report.longrepr, "reprcrash", None)
        return self.weight, _ADDRESS.sub("", str(crash or self.report.longrepr))


def add_text(report: pytest.TestReport, title: str, text: str) -> None:
    """Append a titled section to a failure."""
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longrepr}\n--- {title} ---\n{text}"


def blank_report(item: pytest.Item, when: Any) -> pytest.TestReport:
    keywords: dict[str, Any] = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, when)


def fault_reports(item: pytest.Item, fault: Fault, when: str = "setup") -> list[pytest.TestReport]:
    """The reports of a test that no world gave a verdict on."""
    report = blank_report(item, when)
    report.outcome, report.longrepr = "failed", fault.text
    attached.attach(report, error=fault.as_error())
    before = [blank_report(item, "setup")] if when == "call" else []
    return [*before, report, blank_report(item, "teardown")]


class Merger:
    """Merges the reports of one job.

    ``is_expected(error)`` tells a failure that the controller will excuse, as a known bug's.
    Such a failure never takes the place of another rank's real one.
    """

    def __init__(
        self, item: pytest.Item, result: JobResult, is_expected: Callable[[Error], bool]
    ) -> None:
        self._item = item
        self._ranks = result.ranks
        self._is_expected = is_expected
        self._outcomes = [
            self._outcome(record, data)
            for record in self._ranks
            for data in record.reports.values()
        ]
        deaths = [(record, cause) for record in self._ranks if (cause := explain.death(record))]
        for record, cause in deaths:
            alike = [other.rank for other, its_cause in deaths if its_cause == cause]
            cause = re.sub("^was", "were", cause) if len(alike) > 1 else cause
            self._add_fault(Fault("Crash", f"{name_ranks(alike)} {cause}"), record.phase, record)
        if result.fault:
            phases = {record.phase for record in self._ranks if not record.done}
            phase = next((each for each in ("setup", "call") if each in phases), "teardown")
            self._add_fault(result.fault, phase, None)

    def _load(self, message: Report) -> pytest.TestReport:
        config = self._item.config
        data = copy.deepcopy(message["report"])
        # JSON has no tuples, and pytest tells a skip by one.
        if isinstance(data["longrepr"], list):
            data["longrepr"] = tuple(data["longrepr"])
        for name in ("sections", "user_properties"):
            data[name] = [tuple(entry) for entry in data[name]]
        data.update(nodeid=self._item.nodeid, location=self._item.location)
        report: pytest.TestReport = config.hook.pytest_report_from_serializable(
            config=config, data=data
        )
        return report

    def _outcome(self, record: RankRecord, data: Report) -> PhaseOutcome:
        report, error = self._load(data), data["error"]
        weight = weigh(data)
        if weight == Weight.FAILURE and error and self._is_expected(error):
            weight = Weight.EXPECTED_FAILURE
        return PhaseOutcome(record, report, weight, error)

    def _add_fault(self, fault: Fault, phase: str, record: RankRecord | None) -> None:
        report = blank_report(self._item, phase)
        report.outcome, report.longrepr = "failed", fault.text
        # A marker can hold on one rank alone. One that never got through set-up has not said.
        concerned = [record] if record else [each for each in self._ranks if not each.done]
        reasons = [each.xfail_reason for each in concerned if each.reports] or [
            each.xfail_reason for each in self._ranks if each.reports
        ]
        error = fault.as_error()
        if reasons and None not in reasons:
            report.outcome, report.wasxfail = "skipped", reasons[0] or ""
        if report.skipped or self._is_expected(error):
            weight = Weight.EXPECTED_FAILURE
        else:
            weight = Weight.FAILURE if record else Weight.FAULT
        times = [each.trouble_time for each in self._ranks if each.trouble_time is not None]
        is_first = bool(record and times and record.trouble_time == min(times))
        self._outcomes.append(PhaseOutcome(record, report, weight, error, is_first))

    def reports(self) -> list[pytest.TestReport]:
        """Set-up, subtests, call and teardown, as one process would have reported them."""
        main = [outcome for outcome in self._outcomes if outcome.report.when != "teardown"]
        last = [outcome for outcome in self._outcomes if outcome.report.when == "teardown"]
        cut_off = any(record.phase != "teardown" for record in self._ranks)
        if cut_off and all(outcome.weight >= Weight.ECHO for outcome in main):
            # Trouble in one rank's teardown ended another rank's test, which thus has not passed.
            for outcome in last:
                if outcome.weight < Weight.PASS:
                    outcome.report.when = "call"
                    main.append(outcome)
            last = [outcome for outcome in last if outcome.report.when == "teardown"]
        verdict = self._verdict(main)
        reports = [*self._subtests(), verdict]
        if verdict.when == "call":
            setup = [v for v in main if v.report.when == "setup" and v.weight == Weight.PASS]
            reports.insert(0, self._lead(setup, "setup"))
        if not verdict.passed:  # What follows from the verdict is not a second failure.
            kept = {Weight.FAILURE, Weight.PASS}
            if all(outcome.weight > Weight.FAULT for outcome in main):
                kept.add(Weight.FAULT)
            last = [outcome for outcome in last if outcome.weight in kept]
        reports.append(self._lead(last, "teardown"))
        for report in reports:
            if type(report) is pytest.TestReport:
                report.sections = self._sections(report.when)
        return reports

    def _verdict(self, outcomes: list[PhaseOutcome]) -> pytest.TestReport:
        calls = [outcome for outcome in outcomes if outcome.report.when == "call"]
        troubled = [outcome for outcome in outcomes if outcome.weight < Weight.PASS]
        return self._lead(troubled or calls or outcomes, "setup")

    def _lead(self, outcomes: list[PhaseOutcome], when: str) -> pytest.TestReport:
        if not outcomes:
            return blank_report(self._item, when)
        outcomes = sorted(outcomes, key=lambda outcome: outcome.order)
        lead, report = outcomes[0], outcomes[0].report
        report.duration = max(outcome.report.duration for outcome in outcomes)
        if lead.weight == Weight.SKIP and isinstance(report.longrepr, tuple):
            skipped = {v.record.rank for v in outcomes if v.record and v.weight == Weight.SKIP}
            if len(skipped) < len(self._ranks):
                path, lineno, reason = report.longrepr
                report.longrepr = path, lineno, f"{reason} (on {name_ranks(skipped)} only)"
        elif lead.error:
            attached.attach(report, error=lead.error)
            if lead.record:
                self._add_rank_summary(lead, outcomes)
        return report

    def _add_rank_summary(self, lead: PhaseOutcome, outcomes: list[PhaseOutcome]) -> None:
        groups: dict[object, list[PhaseOutcome]] = defaultdict(list)
        for outcome in outcomes:
            if outcome.record and outcome.weight < Weight.STRICT_XPASS:
                echo = outcome.weight == Weight.ECHO and lead.weight != Weight.ECHO
                groups["echo" if echo else outcome.signature].append(outcome)
        lines, others, spoken = [], [], set()
        for signature, group in groups.items():
            numbers = {outcome.record.rank for outcome in group if outcome.record}
            spoken |= numbers
            who, first = name_ranks(numbers), group[0]
            if first is lead:
                lines.append(f"{who}: failed as shown above")
            elif signature == "echo":
                lines.append(f"{who}: lost the connection, an echo of that failure")
            elif first.weight == Weight.SKIP:
                lines.append(f"{who}: skipped")
            elif first.weight == Weight.EXPECTED_FAILURE and lead.weight < first.weight:
                lines.append(f"{who}: failed as expected")
            else:
                lines.append(f"{who}: failed differently, as shown below")
                others.append((f"on {who}", first.report.longreprtext))
        rest = [record for record in self._ranks if record.rank not in spoken]
        lines += explain.fold(rest, _fate)
        add_text(lead.report, f"world of {len(self._ranks)}", "\n".join(lines))
        for title, text in others:
            add_text(lead.report, title, text)

    def _subtests(self) -> list[pytest.TestReport]:
        """Each subtest once, from a rank where it failed if there is one."""
        chosen: dict[tuple[str, int], pytest.TestReport] = {}
        for record in self._ranks:
            seen: dict[str, int] = defaultdict(int)
            for report in map(self._load, record.subtests):
                seen[name := str(report.head_line)] += 1
                key = name, seen[name]
                if key not in chosen or (report.failed and not chosen[key].failed):
                    chosen[key] = report
        return list(chosen.values())

    def _sections(self, when: str | None) -> list[tuple[str, str]]:
        """Captured output up to this phase, with ranks that printed the same folded together."""
        phases = {"setup": ["setup"], "call": ["setup", "call"]}.get(
            str(when), ["setup", "call", "teardown"]
        )
        texts: dict[tuple[str, str], list[int]] = defaultdict(list)
        for phase in phases:
            for record in self._ranks:
                for stream in ("stdout", "stderr"):
                    if text := str(record.output.get((phase, stream), "")):
                        texts[f"Captured {stream} {phase}", text].append(record.rank)
                for title, text in (
                    record.reports[phase]["report"]["sections"] if phase in record.reports else ()
                ):
                    if title.endswith(phase):
                        texts[title, text].append(record.rank)
        return [(f"{title} ({name_ranks(ranks)})", text) for (title, text), ranks in texts.items()]


def _fate(record: RankRecord) -> str:
    if record.phase == "teardown":
        return "passed"
    if not record.beat:
        return "ended by the controller"
    return "ended by the controller while " + explain.position(record, record.beat_time)
