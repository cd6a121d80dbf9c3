"""Tells the controller, and the user, of the exception that ended a script."""

from __future__ import annotations

import re
import runpy
import sys
import traceback
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.frames import PACKAGE
from pytest_zero3.script.rank import absent, whereabouts
from pytest_zero3.world.messages import Raised
from pytest_zero3.world.worker.facts import describe_error


def _is_our_file(filename: str) -> bool:
    return Path(filename).resolve().is_relative_to(PACKAGE)


def _is_ours(error: Exception) -> bool:
    """Whether our own code raised it, and not the function that a patch of ours was calling."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    passes_on = re.search(r"\b(wrapped|original|func|native)\b", last.line or "")
    is_verdict = isinstance(error, AssertionError)  # as of a script that checks its own saves
    is_absent = last.filename == absent.__file__ and isinstance(error, ModuleNotFoundError)
    return _is_our_file(last.filename) and not (passes_on or is_verdict or is_absent)


def print_traceback(error: Exception, starter: str) -> None:
    """Print it from the script's first frame on, without our patches unless one is at fault."""
    frames, start = error.__traceback__, (starter, runpy.__file__, "<frozen runpy>")
    while frames and frames.tb_frame.f_code.co_filename in start:
        frames = frames.tb_next
    shown = traceback.TracebackException(type(error), error, frames)
    if isinstance(error, Zero3Error) or not _is_ours(error):
        shown.stack[:] = [frame for frame in shown.stack if not _is_our_file(frame.filename)]
    print(*shown.format(), sep="", end="", file=sys.stderr)


def _before_clean_up(error: Exception) -> Exception:
    """The exception that was handed to an ``__exit__`` or a hook, where that raised another."""
    first = error.__context__
    if not isinstance(first, Exception) or error.__suppress_context__:
        return error
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("__exit__", "on_exception"):
            given = [v if isinstance(v, tuple) else [v] for v in frame.f_locals.values()]
            if any(each is first for values in given for each in values):
                return _before_clean_up(first)
    return error


def raised(error: Exception) -> Raised:
    error = _before_clean_up(error)
    whereabouts.mark_place_of(error)
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "kind": "raised",
        "error": describe_error(error),
        "classes": [each.__name__ for each in type(error).mro()],
        "ours": _is_ours(error),
        "stack": [[each.filename, each.lineno, each.name, each.line] for each in frames],
    }
