"""Lets a script import a package that is not installed, and fails only when it uses it.

Projects import at the top what one function needs. Libraries are told that the package is absent,
and so is a script or a framework that catches the error.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError
from typing import Any, TypeGuard

from packaging.requirements import Requirement

from pytest_zero3 import patching
from pytest_zero3.frames import source_of
from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.script.limits import FOR_A_GPU
from pytest_zero3.script.rank import flash
from pytest_zero3.script.rank.journal import (
    called_by_script,
    callers,
    is_projects,
    note,
    take_first,
)

_FLASH = "flash_attn"
_FRAMEWORK = re.compile("-packages/(swift|llamafactory|llmtuner)/")


class Lacked(type):
    """Any name in such a package. It is a class, so that it serves as a base or an annotation."""

    _package: str

    def __getattr__(cls, name: str) -> Any:
        if name == "__all__":
            return []
        if name == "__version__":
            raise _error(cls._package)
        if name.startswith("_") or "_package" not in vars(cls):  # A subclass is the script's own.
            raise AttributeError(name)
        if cls._package == _FLASH and name in flash.FUNCTIONS:
            note("torch's attention in place of flash_attn's")
            return flash.FUNCTIONS[name]
        # An except clause takes no other class, and would hide which package is absent.
        bases = (Exception,) if re.search("Error|Exception", name) else ()
        return Lacked(name, bases, {"_package": cls._package})

    def __getitem__(cls, _: object) -> Lacked:
        return cls

    def _use(cls, *_: object) -> Any:
        raise _error(cls._package)

    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __gt__ = __iter__ = __enter__ = _use

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if line.lstrip().startswith(("@", "print(")):
            return cls  # What it decorates is as absent as it is, and what is printed is not used.
        raise _error(cls._package)


def _error(package: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(f"No module named {package!r}", name=package)


def _may_swallow(node: ast.AST) -> TypeGuard[ast.Try | ast.With]:
    if isinstance(node, ast.Try):
        return any(ast.unparse(each.body[0]) != "raise" for each in node.handlers)
    return isinstance(node, ast.With)


@cache
def _tried_imports(file: str) -> set[int]:
    """The lines of the imports whose failure the file's own code handles."""
    tree = ast.parse(source_of(file))
    guards = filter(_may_swallow, ast.walk(tree))
    inside = (node for guard in guards for step in guard.body for node in ast.walk(step))
    return {node.lineno for node in inside if isinstance(node, ast.Import | ast.ImportFrom)}


def _is_handled() -> bool:
    places = ((frame.f_code.co_filename, frame.f_lineno) for _, frame in callers())
    own = (place for place in places if is_projects(place[0]) or _FRAMEWORK.search(place[0]))
    return any(line in _tried_imports(file) for file, line in own)


def _is_atop_framework(package: str) -> bool:
    """Some releases import a package for GPUs with their trainer, whatever the settings."""
    code = next((frame.f_code for _, frame in callers()), None)
    is_at_top = code and code.co_name == "<module>" and _FRAMEWORK.search(code.co_filename)
    return bool(is_at_top) and package.replace("_", "-") in FOR_A_GPU


def _mention(package: str) -> None:
    note(f"{package} is not installed, which matters only if the script calls it")


def _check_version(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    requirement, args = take_first(args, kwargs, "requirement")
    try:
        wrapped(requirement, *args, **kwargs)
    except PackageNotFoundError:
        package = Requirement(requirement).name
        if package in LIBRARIES or not called_by_script() or _is_handled():
            raise
        _mention(package)


def install() -> None:
    patching.wrap("absent-versions")(_check_version)

    @patching.edit("absent-packages")
    def replace(builtins: Any, _: list[str]) -> None:
        original = builtins.__import__

        def import_(name: str, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(name, *args, **kwargs)
            except ModuleNotFoundError as error:
                package = name.partition(".")[0]
                if error.name != package or package in LIBRARIES:
                    raise
                if not (called_by_script() or _is_atop_framework(package)):
                    raise
                names = kwargs.get("fromlist") or (args[2] if args[2:] else None)
                is_at_hand = package == _FLASH and names and flash.FUNCTIONS.keys() >= set(names)
                if _is_handled() and not is_at_hand:
                    raise
            _mention(package)
            own = {"_package": package}
            private = (each for each in names or () if re.match("_[^_]", each))
            return Lacked(package, (), own | {each: Lacked(each, (), own) for each in private})

        builtins.__import__ = import_
