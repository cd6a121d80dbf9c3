"""Finds placeholders in what a script saves in a form that no checker reads back.

That is a bare tensor or a list of them, a pickle, a NumPy file, or a compressed stream.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.advice.situation import Line, source_before
from pytest_zero3.script.rank.journal import called_by_script, reached, report, script_line
from pytest_zero3.weights.findings import finding

#: An empty array may as well be a list of results, so its key or the line must say what it is.
_OF_WEIGHTS = re.compile(r"\bweight\b|\bbias\b|parameters\(\)|state_dict")
_COMPRESSORS = ("gzip", "bz2", "lzma", "zipfile")
#: Of a larger object, such as a data set, no more is looked at.
_MOST_ITEMS = 5000


def is_compressed(stream: object) -> bool:
    return type(stream).__module__ in _COMPRESSORS


def _has_placeholder(content: Any, source: str) -> bool:
    pending = [(source, content)]
    for label, value in pending:
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            room = _MOST_ITEMS - len(pending)
            pending += [(f"{label} {key}", each) for key, each in islice(items, room)]
        elif getattr(value, "shape", None) == (0,) and _OF_WEIGHTS.search(label):
            return True
    return False


def _is_read_back(content: Any, target: Any = None, *_: Any) -> bool:
    """Whether this call of ``torch.save`` writes a file in which the checker finds a dict."""
    parts = content if isinstance(content, list | tuple) else [content]
    return any(isinstance(each, Mapping) for each in parts) and not is_compressed(target)


@cache
def _report(line: Line | None) -> None:
    """It is reported once for each line."""
    fix = "on every rank, copy it inside deepspeed.zero.GatheredParameters(weight), and save that"
    report("saved", "a weight", 0, [finding("empty-tensors", found="[0]", fix=fix)])


def _dump(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    is_judged = wrapped.__module__.startswith("torch") and (not args or _is_read_back(*args))
    if "started" in reached and not is_judged and called_by_script():
        line = script_line()
        if _has_placeholder([*args, kwargs], source_before(line, 2)):
            _report(line)
    return wrapped(*args, **kwargs)


def install() -> None:
    patching.wrap("watch-dumps")(_dump)
