"""Why a script did not run to its end, from what its ranks said and how they exited."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from pytest_zero3.errors import IMPORT_ERRORS, is_import_error
from pytest_zero3.frames import is_users
from pytest_zero3.script.compiling import build_trouble
from pytest_zero3.script.plan import USAGE_STATUS
from pytest_zero3.world import explain
from pytest_zero3.world.messages import Raised
from pytest_zero3.world.processes import describe_exit
from pytest_zero3.world.records import JobResult, RankRecord, name_ranks

COULD_NOT_RUN = "the script could not be run"
BEFORE_ZERO = "ZeRO never ran, as the script failed before it started"
CPU_BUG = "the script met a bug that a GPU does not have"
OUR_BUG = "zero3 itself crashed; please report that"
KILLED = "a rank was killed from outside, as happens when memory runs out"
TOO_SLOW = "the script was still training at the deadline"

UNLIKE_TENSORS = (
    "The ranks gave one collective tensors of unlike sizes or dtypes, or are in different "
    "collectives. gloo aborts on that, where NCCL may hang or go on with wrong values."
)
_WARNING = re.compile(r"^\S+:\d+: (Future|Deprecation)Warning: .*\n(  \S.*\n)?", re.MULTILINE)
_BAR = re.compile(r"\d%\|.*\| \d+/\d+ \[.*\]\s*$")
_SHOWN_LINES = 40
_SHOWN_REFUSALS = 20
_SHOWN_ALIKE = 2
#: Before any engine is built, these mean a missing file, model or data set.
_MISSING_INPUT = {"OSError", "HFValidationError"}
_NEEDS_GPU = re.compile(
    r"not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs|no attribute '_cuda_|CUDA_HOME"
    r"|from the '(CUDA|CPU)' backend|not implemented for '(Half|BFloat16)'|0 active drivers"
    r"|Ninja is required|Error building extension|Unable to JIT load|dummy base class"
    r"|Only Supports DeepSpeedCPUAdam|not been implemented on CPU backend"
    r"|ProcessGroupGloo.*(unsupported|not support)|[Ff]lash ?[Aa]ttention.*(CPU|not installed)"
)
_MEMORY = re.compile(r"alloc|(?<!pin_)(?<!pinned_)memory(?!_format)|\bmem_|_mem\b")


@dataclass(frozen=True)
class Failure:
    #: The name of the script's exception. Otherwise ``Timeout``, ``Crash`` or ``Zero3Error``.
    type: str
    message: str
    #: The whole story for people, with each rank's fate and the end of the output.
    text: str
    #: The exit status of the rank that failed first.
    returncode: int
    #: Why it is no verdict on ZeRO, or None where it is a fault.
    excuse: str | None
    #: The traceback of the exception, in the form of `Beat`'s stack.
    stack: Sequence[Sequence[Any]] = ()
    #: The stack of each rank that was left in a collective, or lost its connection in one.
    waiting: Sequence[Sequence[Sequence[Any]]] = ()
    #: Whether it was kept from doing harm, so that what it saved may be incomplete.
    was_stopped: bool = False
    #: The cause, the known bugs or the things to add with which `text` ends, if any.
    cause: str = ""
    is_known_bug: bool = False
    #: Whether that cause is a line of the script, though a library is where it shows.
    is_own_mistake: bool = False
    #: The requirement for a release without that known bug or that cause.
    way_past: str | None = None

    @property
    def is_explained(self) -> bool:
        return bool(self.cause)


def returncode(record: RankRecord) -> int:
    return -9 if record.status is None else record.status


def failure_of(name: str, result: JobResult, refusals: Sequence[str]) -> Failure | None:
    """Describe how the script called ``name`` failed, or return None if it did not.

    ``refusals`` are the things that it was kept from doing. Any of them is a failure.
    """
    failure = _own_failure(name, result)
    if not refusals:
        return failure
    failure = failure or Failure("Zero3Error", refusals[0], "", 0, None)
    unsaid = [text for text in refusals if text not in failure.text]
    if len(unsaid) > _SHOWN_REFUSALS:
        unsaid[_SHOWN_REFUSALS:] = [f"and {len(unsaid) - _SHOWN_REFUSALS} more such changes"]
    text = "\n".join(filter(None, [*unsaid, failure.text]))
    return replace(failure, text=text, excuse=COULD_NOT_RUN, was_stopped=True)


def _own_failure(name: str, result: JobResult) -> Failure | None:
    failed = [record for record in result.ranks if returncode(record)]
    failed.sort(key=lambda record: (_is_echo(record), record.trouble_time or float("inf")))
    if result.fault:
        kind, message = result.fault.type, result.fault.text
        lines, shown = [f"{name}: {message}"], failed
    elif failed:
        first = failed[0]
        kind, message = "Crash", _cause(first)
        if first.raised:
            kind, message = first.raised["error"]["type"], first.raised["error"]["message"]
        alike = [record for record in failed if _cause(record) == _cause(first)]
        lines = [f"{name}: {name_ranks(record.rank for record in alike)} {_cause(first)}"]
        lines += explain.fold(
            (record for record in result.ranks if record not in alike),
            lambda record: "lost the connection, an echo" if _is_echo(record) else _cause(record),
        )
        if first.raised and _is_echo(first):
            lines.append(explain.one_sided_advice([first.raised["stack"]]))
        if not first.raised and "op.preamble.length <= op.nbytes" in first.text("stderr"):
            lines.append(UNLIKE_TENSORS)
        shown = [first]
    else:
        return None
    lines += [f"\noutput of {text}" for text in explain.fold(filter(_tail, shown), _tail)]
    status = returncode(failed[0]) if failed else 1
    stack = failed[0].raised["stack"] if failed and failed[0].raised else ()
    excuse = _excuse(result, kind, message)
    if kind != "Zero3Error" and any(each.raised and each.raised["ours"] for each in failed):
        excuse = OUR_BUG
    if not excuse and result.device == "cpu" and _is_about_memory(kind, stack):
        excuse = "the script checks a GPU's memory, which a CPU does not have"
    if not result.fault and failed[0].status == -signal.SIGKILL and not failed[0].killed:
        excuse = KILLED
    if advice := build_trouble(result):
        lines, excuse = [*lines, "", advice], COULD_NOT_RUN
    return Failure(kind, message, "\n".join(lines), status, excuse, stack, _waiting(result, failed))


def _waiting(result: JobResult, failed: Sequence[RankRecord]) -> list[list[Any]]:
    """No rank counts as waiting where another has crashed."""
    if result.fault and result.fault.type == "Timeout":
        beats = (each.beat for each in result.ranks if each.killed)
        return [beat["stack"] for beat in beats if beat and beat["collective"]]
    is_alone = failed and _is_echo(failed[0])
    return [each.raised["stack"] for each in failed if each.raised and is_alone]


def _excuse(result: JobResult, kind: str, message: str) -> str | None:
    if result.fault and result.fault.type == "Crash":  # of torchrun or a host, not of the script
        return COULD_NOT_RUN
    events = result.events()
    early = not any(event["kind"] == "engine" for event in events)
    if any(
        not record.began
        or (record.raised and _lacks_something(record.raised, early))
        or (early and record.status == USAGE_STATUS)
        for record in result.ranks
    ):
        return COULD_NOT_RUN
    if message.startswith(explain.TIMED_OUT) and all(map(_keeps_pace, result.ranks)):
        return TOO_SLOW
    if result.device == "cpu" and kind != "Timeout" and _NEEDS_GPU.search(message):
        return f"{COULD_NOT_RUN} without a GPU"
    reasons = (e["reason"] for e in events if e["kind"] == "excused" and e["error"] == kind)
    return next(reasons, None if any(e["kind"] == "started" for e in events) else BEFORE_ZERO)


def _keeps_pace(record: RankRecord) -> bool:
    """Whether its last step was not much longer ago than the time between any two others."""
    if record.step_time is None or not record.longest_step:
        return False
    return record.beat_time - record.step_time <= 2 * record.longest_step


def _is_about_memory(kind: str, stack: Sequence[Sequence[Any]]) -> bool:
    is_own = kind == "AssertionError" and stack and is_users(stack[-1][0])
    return bool(is_own and _MEMORY.search(stack[-1][3] or ""))


def _lacks_something(raised: Raised, early: bool) -> bool:
    """A package, a file, or code that the poster never showed. Or else we are to blame."""
    excuses = {"Zero3Error", *IMPORT_ERRORS, *(_MISSING_INPUT if early else ())}
    is_snippet = raised["error"]["type"] == "NameError" and is_users(raised["stack"][-1][0])
    is_import = is_import_error(raised["error"]["type"], raised["error"]["message"])
    return raised["ours"] or is_snippet or is_import or bool(excuses & {*raised["classes"]})


def _cause(record: RankRecord) -> str:
    if record.raised:
        error = record.raised["error"]
        return "\n".join(_folded(f"raised {error['type']}: {error['message']}".split("\n")))
    if record.stopped_by:
        return f"was stopped by {record.stopped_by}"
    if record.killed or record.status is None:
        return "ended by the controller"
    return describe_exit(record.status)


def _folded(lines: Iterable[str]) -> list[str]:
    """torch has a line for each tensor that it could not load, which would fill the screen."""
    kept = []
    for is_mismatch, run in groupby(lines, lambda line: line.startswith("\tsize mismatch for ")):
        alike = list(run)
        if is_mismatch and len(alike) > _SHOWN_ALIKE + 1:
            alike[_SHOWN_ALIKE:] = [f"\tand {len(alike) - _SHOWN_ALIKE} more like that"]
        kept += alike
    return kept


def _tail(record: RankRecord) -> str:
    text = record.text("stderr") or record.text("stdout")
    # The reason for a fatal signal comes before Python's long list of every thread's frames.
    before, fatal, stacks = text.partition("Fatal Python error")
    said = _folded(line for line in _WARNING.sub("", before).splitlines() if not _BAR.search(line))
    lines = [*said[-_SHOWN_LINES:], *(fatal + stacks).splitlines()[:1]]
    threads = [each.splitlines() for each in stacks.split("\n\n") if "hread 0x" in each]
    # The main thread is listed last.
    return "\n".join(["", *lines, *(threads[-1][: _SHOWN_LINES // 2] if threads else ())])


def _is_echo(record: RankRecord) -> bool:
    return bool(record.raised and record.raised["error"]["echo"])
