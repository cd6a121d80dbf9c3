"""What the project in the current folder says it needs, and what it is called."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_zero3.compat import tomllib
from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.command import PROJECT_FILES
from pytest_zero3.script.limits import UNUSABLE

#: The user did not name these files, so they may be anything.
_UNREADABLE = Zero3Error, ValueError, SyntaxError, TypeError, AttributeError
_AFTER_REQUIREMENT = re.compile(r"(?:^|\s)(?:#|--|\\$).*")


def _of_requirements(text: str) -> list[str]:
    return [_AFTER_REQUIREMENT.sub("", line).strip() for line in text.split("\n")]


def _of_pyproject(text: str) -> list[str]:
    project = tomllib.loads(text).get("project", {})
    extras = project.get("optional-dependencies", {}).values()
    return [each for group in (project.get("dependencies", ()), *extras) for each in group]


def _of_setup(text: str) -> list[str]:
    """Those that are written out in the call, or in a list whose name speaks of them."""
    found = []
    for node in ast.walk(ast.parse(text)):
        name = node.targets[0] if isinstance(node, ast.Assign) else node
        if re.search("(?i)require|deps", getattr(name, "arg", getattr(name, "id", None)) or ""):
            lists = (each for each in ast.walk(node) if isinstance(each, ast.List))
            found += [e.value for each in lists for e in each.elts if isinstance(e, ast.Constant)]
    return [each for each in found if isinstance(each, str)]


_READERS = {
    "requirements*.txt": _of_requirements,
    "requirements/*.txt": _of_requirements,
    "pyproject.toml": _of_pyproject,
    "setup.py": _of_setup,
}


def _lines(folder: Path) -> Iterator[str]:
    for pattern, read in _READERS.items():
        for file in sorted(folder.glob(pattern), key=lambda each: (len(each.name), each.name)):
            with contextlib.suppress(*_UNREADABLE):
                yield from map(str, read(pasted.read(file)))


def packages(*folders: Path) -> dict[str, str]:
    """By name, what their lists take from the index. The first mention counts."""
    found: dict[str, str] = {}
    for line in (each for folder in dict.fromkeys(folders) for each in _lines(folder)):
        with contextlib.suppress(InvalidRequirement):  # As an option of pip's is.
            wanted = Requirement(line)
            name = canonicalize_name(wanted.name)
            is_meant = not wanted.marker or wanted.marker.evaluate()
            if is_meant and not wanted.url and name not in UNUSABLE:
                found.setdefault(name, f"{name}{wanted.specifier}")
    return found


def oldest(requirements: Iterable[str], used: Mapping[str, str]) -> list[str]:
    """The pin or the lower bound of each, where that is older than the release used."""
    return sorted(
        f"{wanted.name}=={bound.version}"
        for wanted in map(Requirement, requirements)
        for bound in wanted.specifier
        if bound.operator in ("==", ">=", "~=") and wanted.name in used
        if Version(bound.version.removesuffix(".*")) < Version(used[wanted.name])
    )


def _declared(file: Path) -> dict[str, object]:
    """Of ``setup.py``, the arguments of ``setup`` that are written out."""
    if file.suffix == ".toml":
        return dict(tomllib.loads(pasted.read(file)).get("project", {}))
    calls = (each for each in ast.walk(ast.parse(pasted.read(file))) if isinstance(each, ast.Call))
    given = (k for each in calls if ast.unparse(each.func).endswith("setup") for k in each.keywords)
    return {
        str(each.arg): each.value.value for each in given if isinstance(each.value, ast.Constant)
    }


def projects(*folders: Path) -> dict[str, str]:
    """The name of each, with its version, or 0 where its build would work that out."""
    found: dict[str, str] = {}
    for file in (each / name for each in folders for name in PROJECT_FILES):
        with contextlib.suppress(KeyError, *_UNREADABLE):
            declared = _declared(file)
            name = canonicalize_name(str(declared["name"]), validate=True)
            found.setdefault(name, str(Version(str(declared.get("version", 0)))))
    return found
