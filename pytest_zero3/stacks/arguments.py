"""The little that must be known about pytest's arguments before pytest runs."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

#: Options whose value may be the next word. ``-m trl`` names no path, even in trl's checkout.
_TAKES_VALUE = re.compile(
    r"-[xqsvl]*[kmpcorWn]|--(zero-(?!bisect-exit).*|deselect|ignore(-glob)?|rootdir|confcutdir"
    r"|basetemp|junit-?xml|junit-prefix|config-file|override-ini|log-.*|cov|cov-(config|report)"
    r"|tb|maxfail|durations(-min)?|capture|color|import-mode|timeout|hypothesis-(seed|profile))"
)


def test_paths(args: Sequence[str]) -> list[str]:
    """The arguments that name tests."""
    paths = []
    for previous, arg in zip(["", *args], args, strict=False):
        if arg.startswith("-") or _TAKES_VALUE.fullmatch(previous):
            continue
        file = arg.partition("::")[0]
        may_be_value = previous.startswith("--") and "=" not in previous and previous != "--pyargs"
        if not may_be_value or os.path.exists(file) or file.endswith(".py") or "/" in file:
            paths.append(arg)
    return paths


def without_option(args: Sequence[str], option: str) -> list[str]:
    """`args`, less every use of an option that takes a value."""
    joined = option + "=" if option.startswith("--") else option
    return [
        arg
        for previous, arg in zip(["", *args], args, strict=False)
        if option not in (previous, arg) and not arg.startswith(joined)
    ]
