"""Lets peft load and save adapters over twins and stand-ins."""

from __future__ import annotations

import sys
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import stand_ins
from pytest_zero3.script.rank.journal import note, take_first
from pytest_zero3.script.rank.twins import is_tiny_output


def install(plan: Plan) -> None:
    #: Takes the place of a real adapter's weights, from the read to the load.
    unread: dict[str, Any] = {}

    @patching.wrap("read-no-real-adapter")
    def read_adapter(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "model_id")
        if is_tiny_output(plan, name, kwargs):
            return wrapped(name, *args, **kwargs)
        note(f"the adapter {name} starts untrained, as its weights would not fit a twin")
        return unread

    @patching.wrap("load-no-real-adapter")
    def load_adapter(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if any(argument is unread for argument in args):
            return sys.modules["torch"].nn.modules.module._IncompatibleKeys([], [])
        return wrapped(*args, **kwargs)

    @patching.wrap("stand-in-exists")
    def exists(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "repo_id")
        return name in stand_ins.folders or wrapped(name, *args, **kwargs)
