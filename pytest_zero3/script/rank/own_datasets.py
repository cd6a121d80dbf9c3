"""Gives rows of tokens to a script's own Dataset whose files, of whatever format, are missing."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.data_forms import ROWS, cell
from pytest_zero3.script.rank.journal import called_by_script, note, reached

_TOKENS = re.compile(r"""\b(\w*(?:input_ids|attention_mask|labels))(?:["']\s*:|=)""")


def install() -> None:
    @patching.edit("own-datasets")
    def watch(module: Any, _: list[str]) -> None:
        def on_subclass(cls: Any, /, **kwargs: Any) -> None:
            super(module.Dataset, cls).__init_subclass__(**kwargs)
            if {"__init__", "__getitem__"} <= vars(cls).keys() and called_by_script("abc"):
                cls.__init__ = _lenient(cls.__init__)

        module.Dataset.__init_subclass__ = classmethod(on_subclass)


def _lenient(init: Any) -> Any:
    @functools.wraps(init)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except FileNotFoundError as error:
            columns = _TOKENS.findall(inspect.getsource(type(self).__getitem__))
            if "stepped" in reached or not columns:
                raise
            name = type(self).__name__
            note(f"{ROWS:,} rows of tokens stand in for {name}, which lacks {error.filename}")
            own = {"__len__": lambda _: ROWS, "__getitem__": functools.partialmethod(_row, columns)}
            self.__class__ = type(name, (type(self),), own)

    return start


def _row(_: object, columns: list[str], number: int) -> dict[str, Any]:
    if number >= ROWS:
        raise IndexError(number)
    like = {name: name.replace("labels", "input_ids") for name in columns}
    return {name: sys.modules["torch"].tensor(cell(like[name], number)) for name in like}
