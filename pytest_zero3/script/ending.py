"""Why a script did not run to its end, from what its ranks said and how they exited."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_zero3.errors import IMPORT_ERRORS
from pytest_zero3.world import explain
from pytest_zero3.world.processes import describe_exit
from pytest_zero3.world.records import JobResult, RankRecord, name_ranks

_SHOWN_LINES = 40
_SHOWN_REFUSALS = 20
#: Before any engine is built, these mean a missing file, model or data set.
_MISSING_INPUT = {"OSError", "HFValidationError"}
#: With which argparse exits on a bad argument.
_USAGE_STATUS = 2


@dataclass(frozen=True)
class Failure:
    #: The name of the script's exception. Otherwise ``Timeout``, ``Crash`` or ``Zero3Error``.
    type: str
    message: str
    #: The whole story for people, with each rank's fate and the end of the output.
    text: str
    #: The exit status of the rank that failed first.
    returncode: int
    #: Whether it lacked something or was stopped by us, which is no fault of the libraries.
    could_not_run: bool


def returncode(record: RankRecord) -> int:
    return -9 if record.status is None else record.status


def failure_of(name: str, result: JobResult, refusals: Sequence[str]) -> Failure | None:
    """Describe how the script called ``name`` failed, or return None if it did not.

    ``refusals`` are the things that it was kept from doing. Any of them is a failure.
    """
    failure = _own_failure(name, result)
    if not refusals:
        return failure
    failure = failure or Failure("Zero3Error", refusals[0], "", 0, could_not_run=True)
    unsaid = [text for text in refusals if text not in failure.text]
    if len(unsaid) > _SHOWN_REFUSALS:
        unsaid[_SHOWN_REFUSALS:] = [f"and {len(unsaid) - _SHOWN_REFUSALS} more such changes"]
    text = "\n".join(filter(None, [*unsaid, failure.text]))
    return replace(failure, text=text, could_not_run=True)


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
        if _is_echo(first):
            lines.append(explain.ONE_SIDED_ADVICE)
        shown = [first]
    else:
        return None
    lines += [f"\noutput of {text}" for text in explain.fold(filter(_tail, shown), _tail)]
    status = returncode(failed[0]) if failed else 1
    return Failure(kind, message, "\n".join(lines), status, _could_not_run(result))


def _could_not_run(result: JobResult) -> bool:
    if result.fault and result.fault.type == "Crash":  # of torchrun or a host, not of the script
        return True
    early = not any(event["kind"] == "engine" for event in result.events())
    excuses = {"Zero3Error", *IMPORT_ERRORS, *(_MISSING_INPUT if early else ())}
    return any(
        not record.began
        or (record.raised and (record.raised["ours"] or excuses & {*record.raised["classes"]}))
        or (early and record.status == _USAGE_STATUS)
        for record in result.ranks
    )


def _cause(record: RankRecord) -> str:
    if record.raised:
        return f"raised {record.raised['error']['type']}: {record.raised['error']['message']}"
    if record.stopped_by:
        return f"was stopped by {record.stopped_by}"
    if record.killed or record.status is None:
        return "ended by the controller"
    return describe_exit(record.status)


def _tail(record: RankRecord) -> str:
    lines = (record.text("stderr") or record.text("stdout")).splitlines()
    return "\n".join(["", *lines[-_SHOWN_LINES:]])


def _is_echo(record: RankRecord) -> bool:
    return bool(record.raised and record.raised["error"]["echo"])
