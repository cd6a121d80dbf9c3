"""The packages that the project in the current folder says it needs."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.limits import UNUSABLE

_AFTER_REQUIREMENT = re.compile(r"(?:^|\s)(?:#|--|\\$).*")


def packages(folder: Path) -> dict[str, str]:
    """By name, what its ``requirements*.txt`` take from the index. The first mention counts."""
    found: dict[str, str] = {}
    for file in sorted(folder.glob("requirements*.txt"), key=lambda each: len(each.name)):
        with contextlib.suppress(Zero3Error):  # The user did not name this file.
            for line in pasted.read(file).split("\n"):
                with contextlib.suppress(InvalidRequirement):  # As an option of pip's is.
                    wanted = Requirement(_AFTER_REQUIREMENT.sub("", line).strip())
                    name = canonicalize_name(wanted.name)
                    is_meant = not wanted.marker or wanted.marker.evaluate()
                    if is_meant and not wanted.url and name not in UNUSABLE:
                        found.setdefault(name, f"{name}{wanted.specifier}")
    return found
