"""Keeps a script from failing over its output folders, or over a file of the reporter's."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.frameworks import engines
from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import stand_ins
from pytest_zero3.script.rank.journal import called_by_script, callers, note, reached

_INSISTS = re.compile(r"\s*assert (?!not\b).*\n|\s*if not .*:\s*\n\s*(raise|(sys\.)?exit)\b")


def _is_insisted_on(path: object, posted: Collection[str]) -> bool:
    """Whether the script would stop for want of an input, which may yet get a stand-in."""
    name = str(path)
    if not any(name == each or name.startswith(f"{each}/") for each in posted):
        return False
    package, frame = next(callers("pathlib", "genericpath"))
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:2]
    return package not in LIBRARIES and bool(_INSISTS.match("".join(lines)))


def _grant_inputs(plan: Plan) -> None:
    values = (part.rstrip("/") for word in plan.argv[1:] for part in re.split("[=,]", word))
    posted = {each for each in values if each[:1] not in "-" and not os.path.exists(each)}
    # Later, a missing file may be one that the script failed to save.
    engines.on_built(lambda _: posted.clear())

    @patching.wrap("granted-inputs")
    def exists(wrapped: Any, path: Any, args: Any, kwargs: Any) -> Any:
        if (found := wrapped(*args, **kwargs)) or not posted:
            return found
        posted.difference_update([each for each in posted if os.path.lexists(each)])
        if found := _is_insisted_on(path := path or (*args, *kwargs.values())[0], posted):
            note(f"the script is told that {path} exists")
        return found


def install(plan: Plan) -> None:
    _grant_inputs(plan)

    @patching.wrap("output-folders")
    def make(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        except FileExistsError as error:  # Another rank was quicker, between its look and its call.
            is_race = wrapped.__name__ == "makedirs" and plan.is_fresh(error.filename)
            if not (is_race and os.path.isdir(error.filename) and called_by_script()):
                raise
            note(
                f"two ranks raced to make {error.filename}, which in a real run raises "
                "FileExistsError; pass exist_ok=True to os.makedirs"
            )
            return None
        except FileNotFoundError as error:
            mode = str(args[1] if args[1:] else kwargs.get("mode", "r"))
            is_log = wrapped.__name__ == "open" and mode[0] in "wa" and "stepped" not in reached
            folder = os.path.dirname(error.filename or "")
            if mode[0] == "r" and (own := stand_ins.folders.get(folder)):
                file = Path(own, os.path.basename(error.filename))
                file.touch()
                note(f"{error.filename} is the stand-in's, and may be empty")
                return wrapped(file, *args[1:], **kwargs)
            if not (is_log and folder and called_by_script("logging", "pathlib")):
                raise
        os.makedirs(folder, exist_ok=True)
        note(f"the folder {folder} is made, as the script takes it for granted")
        return wrapped(*args, **kwargs)
