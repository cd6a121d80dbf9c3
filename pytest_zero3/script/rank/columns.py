"""Has stand-in data grow whichever columns, splits and rows the script asks of it."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, KeysView, Mapping
from numbers import Integral
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.data_forms import CLASS, CLASS_NAMES, ROWS, cell, is_column
from pytest_zero3.script.rank import sounds
from pytest_zero3.script.rank.journal import (
    called_by_script,
    callers,
    lower,
    note,
    reached,
    take_first,
)
from pytest_zero3.tiny.speech import RATE

#: In a data set's description, which passes to all that is made from it.
MARK = "A stand-in of pytest-zero3."
_MOST_NEW_COLUMNS = 16
_DEMAND = re.compile(
    r"""\s*(?:if ["'](\w+)["'] not in \S+:\s+raise\b|assert ["'](\w+)["'] in \S+\.column_names)"""
)
_PROGRESS_BARS = ("tqdm", "rich")


class _Text(str):
    """A cell's text. It serves as a list, a record or a score too, as the real data may."""

    number = 0

    def __getitem__(self, key: Any) -> Any:
        is_field = isinstance(key, str)
        return _lenient(cell(key, self.number) if is_field else str(self)[key], self.number)

    def __iter__(self) -> Iterator[Any]:
        return (_lenient(each, self.number + place) for place, each in enumerate(str(self)))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if is_column(key) else default

    def __lt__(self, other: object) -> bool:
        """Against a threshold, every second cell passes."""
        return str(self) < other if isinstance(other, str) else self.number % 2 == 0

    def __gt__(self, other: object) -> bool:
        return str(self) > other if isinstance(other, str) else self.number % 2 == 1

    def __le__(self, other: object) -> bool:
        return not self > other

    def __ge__(self, other: object) -> bool:
        return not self < other


def _lenient(value: Any, number: int) -> Any:
    if isinstance(value, list):
        return [_lenient(each, number) for each in value]
    if type(value) is str:
        (value := _Text(value)).number = number % ROWS
    return value


class _Row(dict[str, Any]):
    """One row of a stand-in, which has any column that the script itself reads."""

    number = 0

    def __missing__(self, column: str) -> Any:
        if not (isinstance(column, str) and called_by_script()):
            raise KeyError(column)
        note(f"the stand-in data gains what the script asks for: {column!r}")
        return _lenient(cell(column, self.number), self.number)

    def __contains__(self, column: object) -> bool:
        """A script that knows several layouts looks for their columns, and needs one of them."""
        is_usual = is_column(name := str(column)) and not isinstance(cell(name, 0), int)
        return super().__contains__(column) or (is_usual and called_by_script("collections"))

    def copy(self) -> _Row:
        return _as_row(self, self.number)

    def keys(self) -> Any:
        return KeysView(self)

    def get(self, column: str, default: Any = None) -> Any:
        if column in self:
            return self[column]
        return default


def _as_row(values: Mapping[str, Any], number: int) -> _Row:
    row = _Row({column: _lenient(values[column], number) for column in values})
    row.number = number % ROWS
    return row


def _on_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function of a ``map``, given what a script gets where it reads the rows by itself."""
    numbers = itertools.count()
    return lambda row, *args, **kwargs: function(_as_row(row, next(numbers)), *args, **kwargs)


class _Features(dict[str, Any]):
    """Describes any column that the script asks about. A label has two classes."""

    def __getitem__(self, column: str) -> Any:
        datasets = sys.modules["datasets"]
        if not called_by_script():
            return super().__getitem__(column)
        if CLASS.fullmatch(column):
            return datasets.ClassLabel(names=[*CLASS_NAMES])
        if sounds.is_sound(self.get(column)):
            return datasets.Audio(sampling_rate=RATE)
        return self.get(column) or datasets.Value("string")


def _describe_any_column(module: Any, _: list[str]) -> None:
    own = module.Dataset.features.fget
    lenient = type("Features", (_Features, module.Features), {})

    def features(self: Any) -> Any:
        return lenient(own(self)) if _is_stand_in(self) and called_by_script() else own(self)

    module.Dataset.features = property(features)
    names = module.Dataset.column_names.fget

    def column_names(self: Any) -> Any:
        more = _demanded() if _is_stand_in(self) and called_by_script() else []
        return list(dict.fromkeys([*names(self), *more]))

    module.Dataset.column_names = property(column_names)


def _demanded() -> list[str]:
    """The columns without which the calling line raises. They are made when they are read."""
    _, frame = next(callers())
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:2]
    found = _DEMAND.match("".join(lines))
    return [found[1] or found[2]] if found else []


def install() -> None:
    patching.edit("stand-in-features")(_describe_any_column)

    @patching.wrap("stand-in-rows")
    def iterate(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if _is_stand_in(self) and called_by_script(*_PROGRESS_BARS):
            return map(_as_row, wrapped(), itertools.count())
        return wrapped()

    patching.wrap("stand-in-columns")(_grow)
    patching.wrap("stand-in-chosen-columns")(_grow)

    @patching.wrap("decoded-sounds")
    def cast(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        is_audio = any(type(each).__name__ == "Audio" for each in (*args, *kwargs.values()))
        return self if is_audio and _is_stand_in(self) else wrapped(*args, **kwargs)

    @patching.wrap("copied-stand-in")
    def from_dict(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        data, table = wrapped(*args, **kwargs), args[0] if args else kwargs["mapping"]
        cells = ((name, each[0]) for name, each in table.items() if isinstance(each, list) and each)
        if any(_is_made_up(*each) for each in cells):
            data.info.description = MARK
        return data

    @patching.wrap("stand-in-splits")
    def split(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        first = next(iter(self.values()), None)
        if _is_stand_in(first) and isinstance(args[0], str) and args[0] not in self:
            return first
        return wrapped(*args, **kwargs)


def _is_made_up(column: str, first: object) -> bool:
    """A stream gives plain strings, which only their words tell from the script's own."""
    return isinstance(first, _Text) or (isinstance(first, str) and first == cell(column, 0))


def strings_in(value: object) -> list[str]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [each for item in items for each in strings_in(item)]
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def _is_stand_in(data: Any) -> bool:
    return MARK in (getattr(getattr(data, "info", None), "description", None) or "")


def _with(data: Any, columns: list[str], *, as_chat: bool = False) -> Any:
    """The same data with these columns, made anew."""
    table = data.to_dict()
    for column in columns:
        table[column] = [cell(column, number, as_chat=as_chat) for number in range(len(data))]
        if as_chat and column in ("chosen", "rejected"):  # Whole dialogues, as most sets have.
            table[column] = [
                cell("prompt", number, as_chat=True) + answer
                for number, answer in enumerate(table[column])
            ]
    grown = sys.modules["datasets"].Dataset.from_dict(table)
    for column in data.features.keys() - set(columns):
        if "Image(" in repr(data.features[column]):
            grown = grown.cast_column(column, data.features[column])
    grown.info.description = MARK
    if not as_chat:
        note(f"the stand-in data gains what the script asks for: {', '.join(map(repr, columns))}")
    return grown


def _grow(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
    if (kwargs.pop("num_proc", None) or 1) > 1:
        note("data is prepared in the rank's own process, with no workers")
    if wrapped.__name__ == "__getitem__" and isinstance(args[0], Integral) and _is_stand_in(self):
        row = wrapped(*args)
        return _as_row(row, int(args[0])) if called_by_script("torch") else row
    # Trainer asks for columns that it can do without.
    if (
        "stepped" in reached
        or not _is_stand_in(self)
        or (
            next(callers())[0] == "datasets"
            and (wrapped.__name__ not in ("map", "filter", "remove_columns", "rename_column"))
        )
    ):
        return wrapped(*args, **kwargs)
    method = wrapped.__name__
    first: Any = args[0] if args else next(iter(kwargs.values()), None)
    if method in ("map", "filter"):
        return _apply(wrapped, self, args, kwargs)
    if method == "select":  # The script knows how many rows the real data has.
        return wrapped([each % max(len(self), 1) for each in itertools.islice(first, 4 * ROWS)])
    if method == "train_test_split":
        for name in kwargs.keys() & {"test_size", "train_size"}:
            lower(kwargs, name, max(len(self) // 2, 1))
        return wrapped(*args, **kwargs)
    named = list(first) if isinstance(first, dict) else strings_in(first)
    if absent := [name for name in named if name not in self.column_names]:
        return getattr(_with(self, absent), method)(*args, **kwargs)
    return wrapped(*args, **kwargs)


def _apply(wrapped: Any, data: Any, args: Any, kwargs: Any) -> Any:
    """Call ``map`` or ``filter``, and again with each column that its function fails to find."""
    own, removed = list(data.column_names), strings_in(kwargs.get("remove_columns"))
    named = [*removed, *strings_in(kwargs.get("input_columns"))]
    added = [name for name in dict.fromkeys(named) if name not in own]
    if set(added) & set(removed):  # The script lists the real columns, and would list ours too.
        removed += [name for name in own if name not in removed]
    method, as_chat, first_error = getattr(type(data), wrapped.__name__).__wrapped__, False, None
    function, args = take_first(args, kwargs, "function")
    is_last_try = not function or bool(kwargs.get("input_columns"))
    while True:
        grown = _with(data, added) if added else data
        if as_chat:
            grown = _with(grown, _spoken(grown), as_chat=True)
        if removed:
            kwargs["remove_columns"] = list(dict.fromkeys([*removed, *added]))
        try:
            result = method(grown, function, *args, **kwargs)
        except Exception as error:
            column = _missed(error)
            is_new = isinstance(column, str) and column not in grown.column_names
            if is_new and len(added) < _MOST_NEW_COLUMNS:
                added.append(str(column))
            elif not first_error and _spoken(grown):
                as_chat, first_error = True, error
            elif not is_last_try:
                function, is_last_try = _on_rows(function), True
                as_chat, first_error = False, first_error or error
            else:
                raise first_error or error from None
        else:
            if as_chat:
                note("the stand-in data holds messages, as the script fails on plain text")
            if wrapped.__name__ == "filter" and len(grown) and not len(result):
                note("a filter is passed over, as it would leave none of the stand-in data")
                return grown
            return result


def _missed(error: Exception) -> object:
    """The column that a function failed to find, or the first that its own complaint quotes."""
    if isinstance(error, KeyError) and error.args:
        return error.args[0]
    return next(filter(is_column, re.findall(r"[`'\"](\w+)[`'\"]", str(error))), None)


def _spoken(data: Any) -> list[str]:
    """The columns that hold plain text in some data sets, and messages in others."""
    names = [name for name in data.column_names if cell(name, 0) != cell(name, 0, as_chat=True)]
    return [name for name in names if name != "prompt" or "chosen" not in names]
