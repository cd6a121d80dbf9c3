"""The controller's watch over one job: it listens to the ranks and decides when it is over."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from pytest_zero3.world import explain
from pytest_zero3.world.console import Console
from pytest_zero3.world.heartbeat import INTERVAL
from pytest_zero3.world.records import Fault, JobResult, RankRecord
from pytest_zero3.world.torchrun import Torchrun
from pytest_zero3.world.wire import Message

#: Seconds for torchrun, imports and collection, which a test's deadline does not count.
START_UP = 600.0
#: Seconds that the other ranks get to finish once one has failed.
GRACE = 3.0
#: Seconds that every rank must stand still in a collective for it to be a deadlock.
STALL = 2.0
#: The share of a core below which a waiting rank counts as standing still.
_IDLE = 0.05
_KILL_PATIENCE = 10.0


class Job:
    """One test or script on one torchrun.

    It is over when every rank has finished, shortly after the first failure, at a deadlock or at
    the deadline. Then the children are killed; the hosts live on.
    """

    def __init__(
        self, torchrun: Torchrun, timeout: float, console: Console, output_limit: int, stall: float
    ) -> None:
        self._torchrun = torchrun
        self._timeout = timeout
        self._console = console
        self._stall = stall
        self._ranks = [RankRecord(rank, output_limit) for rank in range(torchrun.size)]
        self._result = JobResult(self._ranks)
        self._began: float | None = None
        self._last_ending = 0.0
        self._abandoned = False

    def run(self, job: Message) -> JobResult:
        for record in self._ranks:
            self._torchrun.send(record.rank, "job", **job)
        sent = monotonic()
        while not all(record.over for record in self._ranks) and not self._cut_short(sent):
            self._listen(0.05)
        self._end_children()
        self._console.finish()
        return self._result

    def _listen(self, timeout: float) -> None:
        for rank, message in self._torchrun.poll(timeout):
            self._hear(self._ranks[rank], message, monotonic())

    def _listen_until(self, condition: Callable[[], object], patience: float) -> bool:
        deadline = monotonic() + patience
        while not condition() and monotonic() < deadline:
            self._listen(0.02)
        return bool(condition())

    def _hear(self, record: RankRecord, message: Message, now: float) -> None:
        troubled, was_over = False, record.over
        match message["kind"]:
            case "output":
                if not self._console.show(record.rank, message["text"]):
                    record.output[record.phase, message["stream"]].write(message["text"])
            case "collected":
                record.output.clear()  # a cold child's own pytest header
            case "began":
                record.began = True
                if all(each.began for each in self._ranks):
                    self._began = now
            case "beat":
                _note_beat(record, message, now)
            case "report" if message["report"].get("$report_type") != "TestReport":
                record.subtests.append(message["report"])
            case "report":
                record.reports[message["report"]["when"]] = message["report"]
                troubled = message["report"]["outcome"] != "passed"
            case "warning":
                record.warnings.append(message)
            case "event":
                record.events.append(message)
            case "raised":
                record.raised, troubled = message["error"], True
            case "done" | "leaving":
                record.farewell, record.done = message, message["kind"] == "done"
            case "exited":
                record.status = message["status"]
                troubled = not record.killed and not (record.farewell and record.status == 0)
            case "stopped":
                record.stopped_by, troubled = message["signal"], True
            case "debugging":
                self._console.attach(record.rank)
            case "prompt":
                self._torchrun.send(record.rank, "input", line=self._console.read_line())
            case "quit":
                self._result.quit = message
            case "refused":
                self._result.fault, self._abandoned = Fault("Crash", message["text"]), True
            case "cannot_fork":
                self._result.cannot_fork, self._abandoned = message["text"], True
        if record.over and not was_over:
            self._last_ending = now
        if troubled and record.trouble_time is None:
            record.trouble_time = now

    def _cut_short(self, sent: float) -> bool:
        now, result = monotonic(), self._result
        if self._abandoned or result.quit:
            return True
        if self._torchrun.broken:
            self._listen_until(lambda: False, 0.3)  # torchrun's last words
            result.fault = Fault("Crash", f"{self._torchrun.broken}\n{self._torchrun.log_tail()}")
            return True
        if self._console.attached:
            return False
        troubles = [each.trouble_time for each in self._ranks if each.trouble_time is not None]
        if troubles:
            return self._wind_down(now - min(troubles), now)
        if self._began is None:
            if now - sent < START_UP:
                return False
            self._abandoned = True
            headline = f"the world did not start in {START_UP:.0f} s"
            result.fault = Fault("Timeout", f"{headline}\n{self._torchrun.log_tail()}")
        elif self._stalled(now, self._stall) or self._left_behind(now):
            result.fault = explain.hang(self._ranks, None, now)
        elif now - self._began > self._timeout and not self._console.debugs_failures:
            self._dump_silent_ranks(now)
            result.fault = explain.hang(self._ranks, self._timeout, now)
        return result.fault is not None

    def _wind_down(self, elapsed: float, now: float) -> bool:
        if self._stalled(now, INTERVAL):
            # Killing the ranks that have finished breaks the collective that the others wait in,
            # so those fail too and tear their fixtures down.
            self._kill([record for record in self._ranks if record.done])
        # A slow teardown after a failure is no reason to stop, short of the deadline.
        tearing_down = all(record.over or record.phase == "teardown" for record in self._ranks)
        if tearing_down and not self._stalled(now, self._stall):
            return elapsed > max(GRACE, self._timeout)
        return elapsed > GRACE

    def _stalled(self, now: float, seconds: float) -> bool:
        """Whether every rank has finished, or has stood still in a collective for so long.

        Waiting for a slow rank does not count: its finishing may have just ended that wait.
        """
        return all(
            record.over
            or (
                min(_still_for(record, now), record.beat_time - self._last_ending) >= seconds
                and _waits_idly(record)
            )
            for record in self._ranks
        )

    def _left_behind(self, now: float) -> bool:
        """Whether a rank stands still, having entered a collective that a finished one has not.

        NCCL waits by spinning, outside the call that began the collective, so only counts tell.
        """
        if self._torchrun.device != "cuda":
            return False
        finished = [record.farewell["counts"] for record in self._ranks if record.farewell]
        return any(
            count > counts.get(group, count)
            for record in self._ranks
            if record.beat and not record.over and _still_for(record, now) >= self._stall
            for group, count in record.beat["counts"].items()
            for counts in finished
        )

    def _dump_silent_ranks(self, now: float) -> None:
        silent = [record for record in self._ranks if explain.is_silent(record, now)]
        for record in silent:
            self._torchrun.send(record.rank, "dump")
        self._listen_until(lambda: not silent, 0.3)

    def _kill(self, records: list[RankRecord]) -> None:
        for record in records:
            if record.status is None and not record.killed:
                record.killed = True
                self._torchrun.send(record.rank, "kill")

    def _end_children(self) -> None:
        self._kill(self._ranks)
        if self._abandoned or not self._listen_until(
            lambda: self._torchrun.broken or all(each.status is not None for each in self._ranks),
            _KILL_PATIENCE,
        ):
            self._torchrun.broken = self._torchrun.broken or "its hosts are out of step"


def _note_beat(record: RankRecord, beat: Message, now: float) -> None:
    last = record.beat
    if not last or (last["stack"], last["counts"]) != (beat["stack"], beat["counts"]):
        record.still_since, record.still_cpu = now, beat["cpu"]
    record.beat, record.beat_time = beat, now


def _still_for(record: RankRecord, now: float) -> float:
    return 0.0 if explain.is_silent(record, now) else record.beat_time - record.still_since


def _waits_idly(record: RankRecord) -> bool:
    if not (record.beat and record.beat["collective"]):
        return False
    busy = record.beat["cpu"] - record.still_cpu
    return bool(busy <= _IDLE * (record.beat_time - record.still_since))
