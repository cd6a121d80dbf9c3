"""Gives a stand-in for each data set that cannot be had, or that ``--data`` names.

It starts with the columns that the trainer expects, and gains any other that the script asks for.
"""

from __future__ import annotations

import csv
import inspect
import itertools
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.data_forms import ANY, FORMS, ROWS, Row, cell, read_rows, rows
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import callers, note, reached

#: In a data set's description, which passes to all that is made from it.
_MARK = "A stand-in of pytest-zero3."
#: The form that each kind of trainer takes, by a word in its name. The rest take text.
_TRAINERS = {
    "prompt": re.compile(r"GRPO|RLOO|PPO|OnlineDPO|XPO|Nash"),
    "preference": re.compile(r"DPO|ORPO|CPO|Reward"),
    "unpaired": re.compile(r"KTO|BCO"),
    "chat": re.compile(r"GKD"),
}
_SPLITS = ("train", "validation", "test")
_MOST_NEW_COLUMNS = 16

_arguments: list[str] = []


def note_trainer(arguments: type) -> None:
    _arguments.extend(each.__name__ for each in arguments.__mro__)


def _usual_form() -> str:
    """Data is often loaded first, so the names that the script has imported count too."""
    names = [name for _, frame in callers() for name in list(frame.f_globals)]
    imported = [name for name in names if re.fullmatch(r"[A-Z]\w+(Trainer|Config)", name)]
    for group in (_arguments, imported):
        for form, pattern in _TRAINERS.items():
            if any(map(pattern.match, group)):
                return form
        if any(name.startswith("SFT") for name in group):
            break
    return "text"


def chosen_for(plan: Plan, names: list[str]) -> str | None:
    """What ``--data`` says of a data set with these names. A path's last part will do."""
    spellings = (each for name in names for each in (name, os.path.basename(name)))
    return next((plan.data[each] for each in spellings if each in plan.data), None)


def rows_for(name: str, choice: str, forms: dict[str, list[Row]] | None = None) -> list[Row]:
    """The rows of a form or of a file. A framework may have ``forms`` of its own."""
    if choice in FORMS:
        note(f"{ROWS:,} made-up rows of the form '{choice}' stand in for the data {name}")
        return (forms or {}).get(choice) or rows(FORMS[choice])
    note(f"the rows of {os.path.basename(choice)} stand in for the data {name}")
    own = read_rows(choice)
    return list(itertools.islice(itertools.cycle(own), max(ROWS, len(own))))


def write_rows(plan: Plan, found: list[Row], name: str) -> str:
    """Write rows in the format of a file of this name, and return the path."""
    file = Path(tempfile.mkdtemp(prefix="data-", dir=plan.scratch), os.path.basename(name))
    with file.open("w", encoding="utf-8", newline="") as stream:
        if file.suffix in (".csv", ".tsv"):
            delimiter = "," if file.suffix == ".csv" else "\t"
            writer = csv.DictWriter(stream, list(found[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(found)
        elif file.suffix == ".json":
            json.dump(found, stream)
        elif file.suffix == ".txt" and list(found[0]) == ["text"]:
            stream.writelines(f"{row['text']}\n" for row in found)
        else:
            stream.writelines(f"{json.dumps(row)}\n" for row in found)
    return str(file)


def _strings(value: object) -> list[str]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [each for item in items for each in _strings(item)]
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def cannot_be_had(error: Exception, names: list[str]) -> bool:
    """Whether loading failed for want of the data, and not on data that is here."""
    classes = " ".join(each.__name__ for each in type(error).__mro__)
    is_absent = isinstance(error, OSError) or re.search(r"HTTP|Connect|Timeout|Validation", classes)
    return bool(is_absent or not any(os.path.exists(name) for name in names)) and not isinstance(
        error, Zero3Error | TypeError | ImportError
    )


def install(plan: Plan) -> None:
    @patching.wrap("stand-in-data")
    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        files = _strings([call.get("data_files"), call.get("data_dir")])
        names = [*files, *_strings([call.get("path"), call.get("dataset_path")])]
        if not (choice := chosen_for(plan, names)):
            try:
                if "" not in files:  # A blanked path would mean every file in the current folder.
                    return wrapped(*args, **kwargs)
            except Exception as error:
                if not cannot_be_had(error, names):
                    raise
        choice = choice or plan.data.get(ANY) or _usual_form()
        return _stand_in(rows_for(names[0] or "''", choice), call, is_made_up=choice in FORMS)

    patching.wrap("stand-in-columns")(_grow)

    @patching.wrap("stand-in-splits")
    def split(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        first = next(iter(self.values()), None)
        if _is_stand_in(first) and isinstance(args[0], str) and args[0] not in self:
            return first
        return wrapped(*args, **kwargs)

    if plan.data.keys() - {ANY}:
        patching.wrap("stand-in-data-files")(_opener(plan))


def _opener(plan: Plan) -> Any:
    made: dict[str, str] = {}

    def open_(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        names = _strings(args[:1]) if not set(mode) & set("wax+") else []
        is_ours = any(n.startswith(plan.scratch) or n in plan.data.values() for n in names)
        if not is_ours and (choice := chosen_for(plan, names)):
            if names[0] not in made:
                made[names[0]] = write_rows(plan, rows_for(names[0], choice), names[0])
            args = (made[names[0]], *args[1:])
        return wrapped(*args, **kwargs)

    return open_


def _stand_in(found: list[Row], call: dict[str, Any], *, is_made_up: bool) -> Any:
    import datasets

    if "completion" in found[0] and is_made_up:  # There a label is a yes or a no.
        found = [row | {"label": bool(row["label"])} for row in found]
    columns = dict.fromkeys(column for row in found for column in row)
    try:
        data = datasets.Dataset.from_dict(
            {name: [row.get(name) for row in found] for name in columns}
        )
    except (ValueError, TypeError) as error:
        raise Zero3Error(f"--data: a column has values of several kinds ({error})") from None
    data.info.description = _MARK if is_made_up else ""
    whole = datasets.DatasetDict
    if call.get("streaming"):
        data, whole = data.to_iterable_dataset(num_shards=8), datasets.IterableDatasetDict
    if split := call.get("split"):
        return [data] * len(split) if isinstance(split, list | tuple) else data
    files = call.get("data_files")
    splits = files if isinstance(files, dict) else ["train"] if files is not None else _SPLITS
    if "dataset_path" in call and not _is_split_next():
        return data
    return whole(dict.fromkeys(splits, data))


def _is_split_next() -> bool:
    """Whether the script takes what ``load_from_disk`` gives for several splits."""
    import linecache

    frame = next(frame for _, frame in callers())
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :]
    name = re.match(r"\s*([\w.]+)\s*=", lines[0]) if lines else None
    owner = re.escape(name[1]) if name else r"\)"
    return bool(re.search(rf"""({owner}|load_from_disk\(.*\))\[["']train""", "".join(lines)))


def _is_stand_in(data: Any) -> bool:
    return _MARK in (getattr(getattr(data, "info", None), "description", None) or "")


def _with(data: Any, columns: list[str], *, as_chat: bool = False) -> Any:
    """The same data with these columns, made anew."""
    table = data.to_dict()
    for column in columns:
        table[column] = [cell(column, number, as_chat=as_chat) for number in range(len(data))]
    grown = sys.modules["datasets"].Dataset.from_dict(table)
    grown.info.description = _MARK
    if not as_chat:
        note(f"the stand-in data gains what the script asks for: {', '.join(map(repr, columns))}")
    return grown


def _grow(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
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
    named = list(first) if isinstance(first, dict) else _strings(first)
    if absent := [name for name in named if name not in self.column_names]:
        return getattr(_with(self, absent), method)(*args, **kwargs)
    return wrapped(*args, **kwargs)


def _apply(wrapped: Any, data: Any, args: Any, kwargs: Any) -> Any:
    """Call ``map`` or ``filter``, and again with each column that its function fails to find."""
    kwargs.pop("num_proc", None)
    own, removed = list(data.column_names), _strings(kwargs.get("remove_columns"))
    named = [*removed, *_strings(kwargs.get("input_columns"))]
    added = [name for name in dict.fromkeys(named) if name not in own]
    if set(added) & set(removed):  # The script lists the real columns, and would list ours too.
        removed += [name for name in own if name not in removed]
    method, as_chat, first_error = getattr(type(data), wrapped.__name__).__wrapped__, False, None
    while True:
        grown = _with(data, added) if added else data
        if as_chat:
            grown = _with(grown, _spoken(grown), as_chat=True)
        if removed:
            kwargs["remove_columns"] = list(dict.fromkeys([*removed, *added]))
        try:
            result = method(grown, *args, **kwargs)
        except Exception as error:
            column = error.args[0] if isinstance(error, KeyError) and error.args else None
            is_new = isinstance(column, str) and column not in grown.column_names
            if is_new and len(added) < _MOST_NEW_COLUMNS:
                added.append(str(column))
            elif not as_chat and _spoken(grown):
                as_chat, first_error = True, error
            else:
                raise first_error or error from None
        else:
            if as_chat:
                note("the stand-in data holds messages, as the script fails on plain text")
            return result


def _spoken(data: Any) -> list[str]:
    """The columns that hold plain text in some data sets, and messages in others."""
    return [name for name in data.column_names if cell(name, 0) != cell(name, 0, as_chat=True)]
