"""Stands in for the data files that a script reads by itself, with ``open``."""

from __future__ import annotations

import linecache
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.frames import is_users, source_of
from pytest_zero3.script.data_forms import ANY, IMAGE_FORMS, ROWS, Row, is_column, rows
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import columns, data, images
from pytest_zero3.script.rank.journal import (
    called_by_script,
    note,
    reached,
    script_line,
    script_source,
)

_SUFFIX = re.compile(r"\.(jsonl?|csv|tsv|txt)$")
#: In an option's name or a file's path.
_DATA = re.compile(r"data|corpus|train|valid|eval|test|dev\b", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"conf|cfg|args|state|info|token|vocab|cache|out|save|log|result|model|deepspeed|ds_|zero",
    re.IGNORECASE,
)
#: A key in the script's code, or a field of a prompt's template.
_KEY = re.compile(r"""["'{](\w+)["'}]""")
#: The packages that read a file for their caller.
_READERS = ("pathlib", "codecs", "pandas", "jsonlines")


def with_stand_ins(plan: Plan, args: list[str]) -> list[str]:
    """The arguments, with empty files for the data that is missing, as scripts look before they
    read. The rows come when a file is opened."""
    found, option = [], ""
    for word in args:
        name, joint, value = word.rpartition("=") if word.startswith("--") else ("", "", word)
        option = name or (word if word.startswith("--") else option)
        is_data = _DATA.search(option) and not _NOT_DATA.search(option) and value != option
        if is_data and value and not os.path.exists(value) and not data.chosen_for(plan, [value]):
            value = _empty(plan, value, is_folder=bool(re.search("dir|folder", option)))
        found.append(name + joint + value)
    return found


def _empty(plan: Plan, posted: str, *, is_folder: bool) -> str:
    if not (is_folder or _SUFFIX.search(posted)):
        return posted
    path = Path(tempfile.mkdtemp(prefix=data.EMPTY, dir=plan.scratch), Path(posted).name or "data")
    if _SUFFIX.search(posted):
        path.touch()
    else:
        path.mkdir()
        source = source_of(plan.argv[0])
        (path / f"train{[*re.findall(r'[*]([.]jsonl?|[.]txt)', source), '.json'][0]}").touch()
    data.posted[str(path)] = posted
    return str(path)


def _is_wanted(name: str) -> bool:
    if data.is_empty_stand_in(name):
        return True
    is_data = _SUFFIX.search(name) and _DATA.search(name) and not _NOT_DATA.search(Path(name).name)
    is_early = "stepped" not in reached
    return bool(is_data and is_early and not os.path.exists(name) and called_by_script(*_READERS))


def _rows_for_script(name: str) -> list[Row]:
    """Rows with each usual column that the script's code names."""
    files = {vars(each).get("__file__") for each in list(sys.modules.values()) if each}
    own = sorted(file for file in files if isinstance(file, str) and is_users(file))
    keys = [key for line in source_of(*own).splitlines(True) for key in _KEY.findall(line)]
    is_text = name.endswith(".txt")
    named = [] if is_text else [*filter(is_column, dict.fromkeys(keys))]
    note(f"{ROWS:,} made-up rows stand in for the data {data.posted_name(name)}")
    return rows(named or ["text"], speakers="value" in keys)


def _rows(plan: Plan, name: str, choice: str | None) -> list[Row]:
    column = None if name.endswith(".txt") else images.column_of_paths(script_source())
    if column and (not choice or choice in IMAGE_FORMS):
        every = IMAGE_FORMS.get(choice or "", 1)
        return images.as_paths(plan, _rows_for_script(name), column, every)
    if not choice:
        return _rows_for_script(name)
    choice, every = images.choose(choice, "chat", name)
    return images.as_files(plan, data.rows_for(data.posted_name(name), choice), every)


def _is_read_by_line() -> bool:
    """Many a ``.json`` holds JSON lines. The script's next line that reads tells which it wants."""
    place = script_line()
    for line in linecache.getlines(place[0])[place[1] - 1 :][:6] if place else ():
        if re.search(r"load\(|\.read\(\)", line):
            return False
        if re.search(r"loads\(|lines", line):
            return True
    return False


def install(plan: Plan) -> None:
    made: dict[str, str] = {}

    @patching.wrap("stand-in-data-files")
    def open_(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        names = columns.strings_in(args[:1]) if not set(mode) & set("wax+") else []
        if not names or not isinstance(name := names[0], str) or name in plan.data.values():
            return wrapped(*args, **kwargs)
        choice = None if name.startswith(plan.scratch) else data.chosen_for(plan, names)
        if name not in made and (choice or _is_wanted(name)):
            found = _rows(plan, name, choice or plan.data.get(ANY))
            made[name] = data.write_rows(plan, found, name, by_line=_is_read_by_line())
        return wrapped(made.get(name) or images.meant_by(name) or args[0], *args[1:], **kwargs)
