"""What the controller learns about a job, rank by rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from pytest_zero3.world.messages import (
    Beat,
    CannotFork,
    Error,
    Event,
    Farewell,
    Quit,
    Raised,
    Report,
    Warned,
)

PHASES = ("setup", "call", "teardown")


class Weight(IntEnum):
    """How much a rank's outcome counts. The lowest value decides the world's."""

    FAILURE = 0
    #: Something wrong with the whole world, such as a hang.
    FAULT = 1
    EXPECTED_FAILURE = 2
    SKIP = 3
    #: A lost connection to a rank that had ended.
    ECHO = 4
    STRICT_XPASS = 5
    PASS = 6


def weigh(message: Report) -> Weight:
    report, error = message["report"], message["error"]
    if error and error["echo"]:
        return Weight.ECHO
    if report["outcome"] == "failed":
        strict = not error and str(report["longrepr"]).startswith("[XPASS(strict)]")
        return Weight.STRICT_XPASS if strict else Weight.FAILURE
    if report["outcome"] == "skipped":
        return Weight.EXPECTED_FAILURE if "wasxfail" in report else Weight.SKIP
    return Weight.PASS


class BoundedText:
    """Text of bounded size: past ``limit`` characters, the middle is left out."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head = ""
        self._tail: list[str] = []
        self._tail_size = 0
        self._dropped = 0

    def write(self, text: str) -> None:
        room = self._half - len(self._head)
        self._head += text[:room]
        self._tail.append(text[room:])
        self._tail_size += len(self._tail[-1])
        if self._tail_size > 2 * self._half:
            self._trim()

    def _trim(self) -> None:
        self._tail = ["".join(self._tail)[-self._half :]]
        self._dropped += self._tail_size - len(self._tail[0])
        self._tail_size = len(self._tail[0])

    def __str__(self) -> str:
        self._trim()
        gap = f"\n... {self._dropped:,} characters left out ...\n" if self._dropped else ""
        return self._head + gap + self._tail[0]


@dataclass
class RankRecord:
    """All that the controller has heard from one rank during a job."""

    rank: int
    output_limit: int
    began: bool = False
    #: See `Began`.
    parameters: list[str] | None = None
    #: By phase.
    reports: dict[str, Report] = field(default_factory=dict)
    subtests: list[Report] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    #: What was adapted for a script, the engines that it built and the files that it wrote.
    events: list[Event] = field(default_factory=list)
    #: When the controller last heard that a script had ended a step, and the longest gap so far.
    step_time: float | None = None
    longest_step: float = 0.0
    #: The exception that ended a script.
    raised: Raised | None = None
    #: The latest heartbeat, and when it reached the controller.
    beat: Beat | None = None
    beat_time: float = 0.0
    #: The heartbeat since which nothing has moved, and how many there have been from that one on.
    first_still_beat: Beat | None = None
    still_beats: int = 0
    #: How many collectives it has entered in each of its process groups.
    counts: dict[str, int] = field(default_factory=dict)
    #: By its own clock, since when it has been over with no thread left that could communicate.
    quiet_since: float | None = None
    #: The child's last message, sent once its test or script is over.
    farewell: Farewell | None = None
    #: Whether a test has been through its whole protocol.
    done: bool = False
    status: int | None = None
    #: Whether the controller ended it, in which case ``status`` says nothing about it.
    killed: bool = False
    stopped_by: str | None = None
    #: In which phase, and when, it first failed, skipped or died.
    left_in: str | None = None
    trouble_time: float | None = None

    def __post_init__(self) -> None:
        self.output: dict[tuple[str, str], BoundedText] = defaultdict(
            lambda: BoundedText(self.output_limit)
        )

    @property
    def over(self) -> bool:
        return self.done or self.status is not None

    @property
    def phase(self) -> str:
        """The phase that it is in, or was in when it ended."""
        if "setup" not in self.reports:
            return "setup"
        in_call = self.reports["setup"]["report"]["outcome"] == "passed" and len(self.reports) == 1
        return "call" if in_call else "teardown"

    @property
    def xfail_reason(self) -> str | None:
        """The reason of an xfail marker that accepts any failure of this rank, even a crash."""
        return self.reports["setup"]["xfail"] if "setup" in self.reports else None

    def text(self, stream: str) -> str:
        return "".join(str(text) for (_, name), text in self.output.items() if name == stream)


@dataclass
class Fault:
    """Something wrong with the world as a whole, which no rank reported itself."""

    #: ``Timeout``, ``Crash`` or an exception's name.
    type: str
    text: str

    def as_error(self) -> Error:
        return {"type": self.type, "message": self.text, "echo": False}


@dataclass
class JobResult:
    ranks: list[RankRecord]
    device: str = ""
    #: ``warm`` or ``cold``.
    mode: str = ""
    #: Why it ran cold, where the user had left that choice to us.
    cold_reason: str | None = None
    fault: Fault | None = None
    #: A rank called ``pytest.exit``, or its debugger was told to quit.
    quit: Quit | None = None
    #: Why a host ran nothing, and the test modules to blame if there are any.
    cannot_fork: CannotFork | None = None

    def events(self) -> list[Event]:
        return [event for record in self.ranks for event in record.events]


def name_ranks(numbers: Iterable[int]) -> str:
    """Give words such as ``rank 1`` or ``ranks 0-2, 5``."""
    runs: list[list[int]] = []
    for number in (ordered := sorted(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' if len(ordered) > 1 else ''} {text}"
