"""A scripted world with a fake clock, which takes the place of a torchrun for `Job`."""

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import pytest

from pytest_zero3.plugin.merge import Merger
from pytest_zero3.world.job import Job, Rules
from pytest_zero3.world.messages import INTERVAL
from pytest_zero3.world.rank_output import RankOutput

TICK = 0.05
DEADLINE = 300
#: How a script can end its call: the report's outcome and the type of its error.
ENDINGS = {
    "pass": ("passed", None),
    "fail": ("failed", "AssertionError"),
    "skip": ("skipped", "Skipped"),
    "xfail": ("skipped", "KeyError"),
    "xpass": ("failed", None),
    "known": ("failed", "KnownError"),
    "echo": ("failed", "RuntimeError"),
}


@dataclass(frozen=True)
class Step:
    """``work`` for so many seconds, or enter a ``collective`` of a group that takes so long.

    ``thread`` starts one that enters the group's collective after that time. ``pause`` stops the
    heartbeat too, as native code that holds the GIL does.
    """

    kind: str
    seconds: float = 0.0
    group: tuple[int, ...] = ()


@dataclass(frozen=True)
class Script:
    steps: tuple[Step, ...] = ()
    #: One of `ENDINGS`, or ``crash``.
    ending: str = "pass"
    teardown_seconds: float = 0.0
    teardown_fails: bool = False
    #: The delays of its messages, used in turn. They still arrive in order.
    delays: tuple[float, ...] = (0.0,)


@dataclass
class Rank:
    number: int
    script: Script
    stack: list = field(default_factory=list)
    collective: str | None = None
    counts: Counter = field(default_factory=Counter)
    threads: list = field(default_factory=list)
    waiting_threads: list = field(default_factory=list)
    paused: bool = False
    dead: bool = False
    aborted: bool = False
    next_beat: float = INTERVAL
    last_arrival: float = 0.0
    sent: int = 0


class World:
    broken = None

    def __init__(self, item, scripts, device):
        self.device = device
        self.size, self.now = len(scripts), 0.0
        self._item = item
        self._ranks = [Rank(number, script) for number, script in enumerate(scripts)]
        self._groups = {step.group for script in scripts for step in script.steps if step.group}
        self._running = [(rank, self._test(rank)) for rank in self._ranks]
        self._in_flight, self._order, self._kills = [], itertools.count(), []

    def send(self, rank, message):
        if message["kind"] == "kill":
            self._kills.append((self.now + self._ranks[rank].script.delays[0], self._ranks[rank]))
        self._ranks[rank].aborted |= message["kind"] == "abort"

    def poll(self, timeout):
        self.now += TICK
        for rank in [rank for when, rank in self._kills if when <= self.now and not rank.dead]:
            self._die(rank, -9)
        for rank, thread in list(self._running):
            if not rank.dead:
                next(thread, None)
        for rank in self._ranks:
            if not (rank.dead or rank.paused) and self.now >= rank.next_beat:
                rank.next_beat = self.now + INTERVAL
                state = {"stack": rank.stack, "collective": rank.collective, "timeout": None}
                state |= {"threads": [*rank.threads], "waiting_threads": [*rank.waiting_threads]}
                self._tell(rank, "beat", **state, cpu=self.now if self.device == "cuda" else 0.0)
        heard = []
        while self._in_flight and self._in_flight[0][0] <= self.now:
            heard.append(heapq.heappop(self._in_flight)[2:])
        return heard

    def _tell(self, rank, kind, **fields):
        delay = rank.script.delays[rank.sent % len(rank.script.delays)]
        rank.sent += 1
        rank.last_arrival = max(rank.last_arrival, self.now + delay)
        counts = {str(g): rank.counts[g] for g in self._groups if rank.number in g}
        message = {"kind": kind, "time": self.now, "counts": counts, **fields}
        if kind == "done":
            message["farewell"] = dict(message)
        heapq.heappush(
            self._in_flight, (rank.last_arrival, next(self._order), rank.number, message)
        )

    def _die(self, rank, status):
        rank.dead = True
        self._tell(rank, "exited", status=status)

    def _report(self, rank, when, ending):
        outcome, kind = ENDINGS[ending]
        text = {"pass": None, "skip": ("f.py", 1, "skip"), "xpass": "[XPASS(strict)]"}.get(
            ending, f"{ending} on rank {rank.number}"
        )
        report = pytest.TestReport(self._item.nodeid, self._item.location, {}, outcome, text, when)
        error = kind and {"type": kind, "message": str(text), "echo": ending == "echo"}
        if ending == "xfail":
            report.wasxfail = ""
        config = self._item.config
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        self._tell(rank, "report", report=data, error=error, xfail=None)

    def _sleep(self, seconds):
        end = self.now + seconds
        while self.now < end:
            yield

    def _collective(self, rank, step):
        """False where a member died without entering it. NCCL has to be told that."""
        rank.counts[step.group] += 1
        number, members = rank.counts[step.group], [self._ranks[n] for n in step.group]
        while absent := [each for each in members if each.counts[step.group] < number]:
            if rank.aborted if self.device == "cuda" else any(each.dead for each in absent):
                return False
            yield
        return True

    def _thread(self, rank, step):
        yield from self._sleep(step.seconds)
        rank.waiting_threads.append(rank.threads.pop())
        yield from self._collective(rank, step)
        rank.waiting_threads.pop()

    def _test(self, rank):
        script, ending = rank.script, rank.script.ending
        self._tell(rank, "began", parameters=None)
        self._report(rank, "setup", "pass")
        for step in script.steps:
            # One line for all steps of a kind, as in a loop.
            rank.stack = [["test_it.py", 1, step.kind, ""]]
            if step.kind == "thread":
                rank.threads.append("Thread-1")
                self._running.append((rank, self._thread(rank, step)))
                continue
            if step.kind == "collective":
                rank.collective = None if self.device == "cuda" else "barrier"  # NCCL spins later.
                if not (yield from self._collective(rank, step)):
                    ending = "echo"
                    break
            rank.paused = step.kind == "pause"
            yield from self._sleep(step.seconds)
            rank.collective, rank.paused = None, False
        rank.stack, rank.collective = [], None
        if ending == "crash":
            self._die(rank, -11)
            return
        self._report(rank, "call", ending)
        yield from self._sleep(script.teardown_seconds)
        self._report(rank, "teardown", "fail" if script.teardown_fails else "pass")
        self._tell(rank, "done")


@dataclass
class Outcome:
    #: passed, skipped, xfailed, known or failed.
    verdict: str
    text: str
    seconds: float


def run(item, scripts, device="cpu"):
    """What `Job` and `Merger` make of these scripts, one for each rank."""
    world = World(item, scripts, device)
    has_known_bug = any(script.ending == "known" for script in scripts)
    rules = Rules(DEADLINE, expects_failures=has_known_bug)
    result = Job(world, rules, RankOutput(), lambda: world.now).run({"kind": "test"})
    reports = Merger(item, result, lambda error: error["type"] == "KnownError").reports()
    verdicts = set()
    for report in reports:
        if getattr(report, "zero3_error", {}).get("type") == "KnownError":
            verdicts.add("known")
        else:
            verdicts.add("xfailed" if hasattr(report, "wasxfail") else report.outcome)
    verdict = next(v for v in ("failed", "known", "xfailed", "skipped", "passed") if v in verdicts)
    return Outcome(verdict, "\n".join(report.longreprtext for report in reports), world.now)


def finishers(scripts):
    """The ranks that reach the end of their script, given unlimited time and nobody's help."""
    places, counts = [0] * len(scripts), [Counter() for _ in scripts]
    entered = [-math.inf] * len(scripts)
    moved = True
    while moved:
        moved = False
        for rank, script in enumerate(scripts):
            if places[rank] == len(script.steps):
                continue
            step = script.steps[places[rank]]
            if step.group and entered[rank] < places[rank]:
                counts[rank][step.group] += 1
                entered[rank], moved = places[rank], True
            number = counts[rank][step.group]
            if step.kind != "collective" or all(
                counts[n][step.group] >= number for n in step.group
            ):
                places[rank], moved = places[rank] + 1, True
    return {rank for rank, script in enumerate(scripts) if places[rank] == len(script.steps)}
