"""How patches tell the controller what they did, and find out who called them."""

from __future__ import annotations

import ast
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from types import FrameType
from typing import Any, Literal

from pytest_zero3.frames import is_users, source_of
from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.weights.findings import Finding
from pytest_zero3.world.messages import Action, Event, Milestone
from pytest_zero3.world.wire import Channel

#: The first parameter of each ``from_pretrained``, for `take_first`.
MODEL_NAME = "pretrained_model_name_or_path"

#: By process id. A forked worker shares the socket, and would garble the messages.
_hosts: dict[int, Channel] = {}
_noted: set[str] = set()
reached: set[str] = set()
#: What is known of who entered `zero.Init` last.
init_traits: list[str] = []
#: Installed projects that are written for GPUs as scripts are. The package whose module the command
#: runs joins them, unless it is one that we know.
_project = {"openrlhf", "FlagEmbedding", "fastchat"}
_KNOWN = {*LIBRARIES, "llamafactory", "llmtuner", "swift"}


def begin(host: Channel, module: str | None = None) -> None:
    _hosts[os.getpid()] = host
    _project.update({module.partition(".")[0]} - _KNOWN if module else ())


def is_projects(file: str) -> bool:
    """Whether it is the user's, or of an installed project that takes a script's place."""
    return is_users(file) or any(f"-packages/{name}/" in file for name in _project)


def tell(event: Event) -> None:
    if host := _hosts.get(os.getpid()):
        host.send({"kind": "event", "event": event})


def note(text: str) -> None:
    """List an adaptation in the output."""
    if text not in _noted:
        _noted.add(text)
        tell({"kind": "adapted", "text": text})


def mark(*traits: str) -> None:
    """Tell the controller what is true of this run, for its advice and its further attempts."""
    tell({"kind": "traits", "words": list(traits)})


def reach(milestone: Literal["started", "partitioning", "stepped", "checkpoint_wanted"]) -> None:
    if milestone not in reached:
        reached.add(milestone)
        tell(Milestone(kind=milestone))


def change(settings: dict[str, Any], name: str, value: object) -> None:
    """Set a value, and list that if it differs."""
    if (old := settings.get(name)) != value:
        settings[name] = value
        note(f"{name}={value!r} in place of {old!r}")


def lower(settings: dict[str, Any], name: str, most: int) -> None:
    if isinstance(settings.get(name), int | float) and settings[name] > most:
        change(settings, name, most)


def _frames() -> Iterator[tuple[str, FrameType]]:
    """Each calling frame outside this module, with its module's name."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module := str(frame.f_globals.get("__name__"))) != __name__:
            yield module, frame


def callers(*passing: str) -> Iterator[tuple[str, FrameType]]:
    """Yield each calling frame with its top package, leaving out ours and those in ``passing``."""
    for module, frame in _frames():
        if (package := module.partition(".")[0]) not in ("pytest_zero3", "wrapt", *passing):
            yield package, frame


def _is_scripts(package: str, frame: FrameType) -> bool:
    return package not in LIBRARIES and is_projects(frame.f_code.co_filename)


def called_by_script(*passing: str) -> bool:
    return next((_is_scripts(*caller) for caller in callers(*passing)), False)


def called_straight_by_script(patch: str) -> bool:
    """Whether only this module lies between. Our checks run inside the script's calls too."""
    for module, frame in _frames():
        if not module.startswith((patch, "wrapt", "pytest_zero3.patching")):
            package = module.partition(".")[0]
            return package != "pytest_zero3" and _is_scripts(package, frame)
    return False


def script_line() -> tuple[str, int] | None:
    """The innermost line of the user's code that is running."""
    frames = (frame for package, frame in callers() if _is_scripts(package, frame))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in frames), None)


def script_handlers() -> list[ast.ExceptHandler]:
    """The first handler of each ``try`` whose body holds that line."""
    file, number = script_line() or ("", 0)
    tries = (each for each in ast.walk(ast.parse(source_of(file))) if isinstance(each, ast.Try))
    return [h for each in tries for h in each.handlers[:1] if each.lineno < number < h.lineno]


def script_source() -> str:
    """The code of each of the user's files that is running."""
    return source_of(*filter(is_projects, (frame.f_code.co_filename for _, frame in callers())))


def report(
    action: Action,
    name: str,
    tensors: int,
    findings: Iterable[Finding],
    line: tuple[str, int] | None = None,
) -> None:
    """Tell the controller what a check of this rank has found, by default at the script's line."""
    tell(
        {
            "kind": "checked",
            "action": action,
            "name": name,
            "line": line or script_line(),
            "tensors": tensors,
            "findings": [asdict(each) for each in findings],
        }
    )


def take_first(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> tuple[Any, Any]:
    """A call's first argument, however it was passed, and the positional ones after it."""
    return (args[0], args[1:]) if args else (kwargs.pop(name, None), ())
