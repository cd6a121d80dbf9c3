"""The controller's watch over one job: it listens to the ranks and decides when it is over."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from pytest_zero3.world import deadlock, explain
from pytest_zero3.world.messages import INTERVAL, Began, Exited, Message, Order, Report
from pytest_zero3.world.rank_output import RankOutput
from pytest_zero3.world.records import Fault, JobResult, RankRecord, Weight, name_ranks, weigh
from pytest_zero3.world.torchrun import Torchrun

#: Seconds for torchrun, imports and collection, which a test's deadline does not count.
START_UP = 600.0
#: Seconds that the other ranks get to finish once one has really failed.
GRACE = 3.0
#: Characters kept of each stream: per rank and phase of a test, and per rank of a script.
TEST_OUTPUT, SCRIPT_OUTPUT = 200_000, 16_000_000
_KILL_PATIENCE = 10.0


@dataclass(frozen=True)
class Rules:
    """When a job is cut short."""

    #: The deadline, in seconds from when every rank has begun.
    timeout: float
    #: See `deadlock.STALL`.
    stall: float = deadlock.STALL
    #: Whether a failure may turn out to be an expected one, so that none may end the other ranks.
    expects_failures: bool = False
    is_script: bool = False


class Job:
    """One test or script on one torchrun.

    It is over when every rank has finished, shortly after the first real failure, when the world
    can go no further, or at the deadline. Then the children are killed; the hosts live on. A skip
    or an expected failure on one rank leaves the others all their time.
    """

    def __init__(
        self,
        torchrun: Torchrun,
        rules: Rules,
        output: RankOutput,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._torchrun = torchrun
        self._rules = rules
        self._output = output
        self._clock = clock
        limit = SCRIPT_OUTPUT if rules.is_script else TEST_OUTPUT
        self._ranks = [RankRecord(rank, limit) for rank in range(torchrun.size)]
        self._result = JobResult(self._ranks)
        self._began: float | None = None
        self._first_failure: float | None = None
        self._abandoned = False

    def run(self, order: Order) -> JobResult:
        for record in self._ranks:
            self._torchrun.send(record.rank, order)
        sent = self._clock()
        while not all(record.over for record in self._ranks) and not self._cut_short(sent):
            self._listen(0.05)
        self._end_children()
        self._output.finish()
        return self._result

    def _listen(self, timeout: float) -> None:
        for rank, message in self._torchrun.poll(timeout):
            self._hear(self._ranks[rank], message, self._clock())

    def _listen_until(self, condition: Callable[[], object], patience: float) -> bool:
        deadline = self._clock() + patience
        while not condition() and self._clock() < deadline:
            self._listen(0.02)
        return bool(condition())

    def _hear(self, record: RankRecord, message: Message, now: float) -> None:
        match message["kind"]:
            case "output":
                if not self._output.show(record.rank, message["text"]):
                    record.output[record.phase, message["stream"]].write(message["text"])
            case "event" if message["event"]["kind"] == "step_ended":
                if record.step_time is not None:
                    record.longest_step = max(record.longest_step, now - record.step_time)
                record.step_time = now
            case "event":
                record.events.append(message["event"])
            case "exited":
                self._hear_exit(record, message, now)
            case _ if record.killed:
                pass  # Ranks do not all die at once, and the last ones complain of the first.
            case "collected":
                record.output.clear()  # a cold child's own pytest header
            case "began":
                self._hear_beginning(record, message, now)
            case "beat":
                deadlock.note_beat(record, message)
                record.beat_time = now
            case "report":
                self._hear_report(record, message, now)
            case "warning":
                record.warnings.append(message)
            case "raised":
                record.raised = message
                self._note_trouble(record, now, is_failure=True)
            case "done" | "leaving":
                record.farewell, record.done = message["farewell"], message["kind"] == "done"
                record.counts = record.farewell["counts"]
            case "stopped":
                record.stopped_by = message["signal"]
                self._note_death(record, now)
                self._kill([record])
            case "debugging":
                self._output.attach(record.rank)
            case "prompt":
                self._torchrun.send(
                    record.rank, {"kind": "input", "line": self._output.read_line()}
                )
            case "quit":
                self._result.quit = message
            case "not_collected":
                self._result.fault, self._abandoned = Fault("Crash", message["text"]), True
            case "cannot_fork":
                self._result.cannot_fork = message

    def _hear_beginning(self, record: RankRecord, message: Began, now: float) -> None:
        record.began, record.parameters = True, message["parameters"]
        if not all(each.began for each in self._ranks):
            return
        self._began = now
        # The same values under other ids: their order differs from process to process.
        own, siblings = self._ranks[0].parameters or ["", ""]
        if others := [
            each.rank
            for each in self._ranks
            if each.parameters and each.parameters[0] != own and each.parameters[1] == siblings
        ]:
            self._result.fault = Fault(
                "Zero3Error",
                f"{name_ranks(others)} got other parameters than rank 0 under this test id, as "
                "their order differs between processes; parametrize over a list, or sort them",
            )

    def _hear_report(self, record: RankRecord, report: Report, now: float) -> None:
        if report["report"].get("$report_type") != "TestReport":
            record.subtests.append(report)
            return
        weight = weigh(report)
        # A rank that passes against a strict xfail has not failed while another may yet xfail.
        if weight < Weight.STRICT_XPASS:
            self._note_trouble(record, now, weight == Weight.FAILURE)
        record.reports[report["report"]["when"]] = report

    def _hear_exit(self, record: RankRecord, message: Exited, now: float) -> None:
        record.status, record.quiet_since = message["status"], message["time"]
        if not (record.killed or record.done or (self._rules.is_script and record.status == 0)):
            self._note_death(record, now)

    def _note_death(self, record: RankRecord, now: float) -> None:
        self._note_trouble(record, now, is_failure=record.xfail_reason is None)
        if not record.began and self._first_failure is None:  # so no other rank can begin
            self._first_failure = now

    def _note_trouble(self, record: RankRecord, now: float, is_failure: bool) -> None:
        if record.left_in is None:
            record.left_in, record.trouble_time = record.phase, now
        if is_failure and not self._rules.expects_failures and self._first_failure is None:
            self._first_failure = now

    def _cut_short(self, sent: float) -> bool:
        now, result = self._clock(), self._result
        if result.fault or result.quit or result.cannot_fork:
            return True
        if self._torchrun.broken:
            self._listen_until(lambda: False, 0.3)  # torchrun's last words
            result.fault = Fault("Crash", f"{self._torchrun.broken}\n{self._torchrun.log_tail()}")
            return True
        if self._output.attached:
            return False
        if self._first_failure is not None:
            return self._wind_down(now - self._first_failure)
        if self._began is None:
            if now - sent > START_UP:
                self._abandoned = True
                headline = f"the world did not start in {START_UP:.0f} s"
                result.fault = Fault("Timeout", f"{headline}\n{self._torchrun.log_tail()}")
        elif self._is_stuck():
            if deadlock.is_excused(self._ranks):
                return not self._release()
            result.fault = explain.hang(self._ranks, None, now)
        elif self._waits_for_leavers():
            self._release()
        elif now - self._began > self._rules.timeout:
            self._dump_silent_ranks(now)
            result.fault = explain.hang(self._ranks, self._rules.timeout, now)
        return result.fault is not None

    def _stands_still(self, seconds: float) -> bool:
        return deadlock.stands_still(self._ranks, seconds, self._torchrun.device)

    def _is_stuck(self) -> bool:
        rules = self._rules
        return self._stands_still(rules.stall) and self._stands_still(
            deadlock.patience(self._ranks, rules.stall, rules.timeout)
        )

    def _waits_for_leavers(self) -> bool:
        """Whether the counts of collectives prove that all wait for a rank that left the test."""
        return (
            any(record.done and record.status is None for record in self._ranks)
            and self._stands_still(INTERVAL)
            and deadlock.waits_for_finished(self._ranks)
            and deadlock.is_excused(self._ranks)
        )

    def _release(self) -> bool:
        """Kill the finished ranks, and say whether there were any.

        That breaks the collective in which the others wait, so they end too and tear their
        fixtures down. NCCL does not notice, so there the others are told to abort.
        """
        finished = [record for record in self._ranks if record.done and record.status is None]
        self._kill(finished)
        if finished and self._torchrun.device == "cuda" and not self._rules.is_script:
            for record in self._ranks:
                if not (record.over or record.killed):
                    self._torchrun.send(record.rank, {"kind": "abort"})
                    record.still_beats = 0
        return bool(finished)

    def _wind_down(self, elapsed: float) -> bool:
        if self._stands_still(INTERVAL):
            self._release()
        # A slow teardown after a failure is no reason to stop, short of the deadline.
        tearing_down = all(record.over or record.phase == "teardown" for record in self._ranks)
        if tearing_down and not self._stands_still(self._rules.stall):
            return elapsed > max(GRACE, self._rules.timeout)
        return elapsed > GRACE

    def _dump_silent_ranks(self, now: float) -> None:
        silent = [record for record in self._ranks if explain.is_silent(record, now)]
        for record in silent:
            self._torchrun.send(record.rank, {"kind": "dump"})
        self._listen_until(lambda: not silent, 0.3)

    def _kill(self, records: list[RankRecord]) -> None:
        for record in records:
            if record.status is None and not record.killed:
                record.killed = True
                self._torchrun.send(record.rank, {"kind": "kill"})

    def _end_children(self) -> None:
        self._kill(self._ranks)
        hosts_in_step = not (self._abandoned or self._result.cannot_fork) and self._listen_until(
            lambda: self._torchrun.broken or all(each.status is not None for each in self._ranks),
            _KILL_PATIENCE,
        )
        if not hosts_in_step:
            self._torchrun.broken = self._torchrun.broken or "its hosts are out of step"
