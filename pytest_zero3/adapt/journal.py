"""How adaptations hook into libraries, and tell the controller what they did."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from pytest_zero3.frames import is_users
from pytest_zero3.libraries import LIBRARIES

#: Called with the original, its instance or class, and the arguments, as wrapt does.
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

#: Where every Trainer's arguments pass, for `patch`.
TRAINING_ARGUMENTS = "transformers.training_args", "TrainingArguments.__post_init__"
#: The first parameter of each ``from_pretrained``, for `take_first`.
MODEL_NAME = "pretrained_model_name_or_path"

_senders: dict[int, Callable[..., object]] = {}
_noted: set[str] = set()


def begin(send: Callable[..., object]) -> None:
    _senders[os.getpid()] = send


def tell(event: str, **fields: object) -> None:
    # A forked worker shares the socket, and would garble the messages.
    if send := _senders.get(os.getpid()):
        send("event", event=event, **fields)


def note(text: str) -> None:
    """List an adaptation in the output."""
    if text not in _noted:
        _noted.add(text)
        tell("adapted", text=text)


def patch(module: str, name: str) -> Callable[[Wrapper], Wrapper]:
    """Wrap ``name`` once ``module`` is imported, in the releases that have it."""

    def register(wrapper: Wrapper) -> Wrapper:
        def apply(imported: Any) -> None:
            found = imported
            for part in name.split("."):
                found = getattr(found, part, None)
            if found is not None:
                wrap_function_wrapper(imported, name, wrapper)

        register_post_import_hook(apply, module)
        return wrapper

    return register


def callers(*passing: str) -> Iterator[tuple[str, FrameType]]:
    """The frames outwards and their top packages, but for ours and those named."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("pytest_zero3", "wrapt", *passing):
            yield package, frame
        frame = frame.f_back


def _is_scripts(package: str, frame: FrameType) -> bool:
    return package not in LIBRARIES and is_users(frame.f_code.co_filename)


def called_by_script(*passing: str) -> bool:
    return next((_is_scripts(*caller) for caller in callers(*passing)), False)


def script_line() -> tuple[str, int] | None:
    """The innermost line of the user's code that is running."""
    frames = (frame for package, frame in callers() if _is_scripts(package, frame))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in frames), None)


def take_first(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> tuple[Any, Any]:
    """A call's first argument, however it was passed, and the positional ones after it."""
    return (args[0], args[1:]) if args else (kwargs.pop(name, None), ())
