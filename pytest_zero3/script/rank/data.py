"""Gives a stand-in for each data set that cannot be had, or that ``--data`` names.

It starts with the columns that the trainer expects, and `columns` adds any others.
"""

from __future__ import annotations

import ast
import csv
import inspect
import itertools
import json
import linecache
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.errors import Zero3Error
from pytest_zero3.frames import source_of
from pytest_zero3.script.data_forms import (
    ANY,
    FEW_ROWS,
    FORMS,
    IMAGE_FORMS,
    ROWS,
    Row,
    is_column,
    read_rows,
    rows,
)
from pytest_zero3.script.plan import MADE_UP, Plan
from pytest_zero3.script.rank import columns, diffusion_inputs, images, sounds
from pytest_zero3.script.rank.journal import callers, mark, note, script_handlers

#: The form that each kind of trainer takes, by a word in its name. The rest take text.
_TRAINERS = {
    "prompt": re.compile(r"GRPO|RLOO|PPO|OnlineDPO|XPO|Nash"),
    "preference": re.compile(r"DPO|ORPO|CPO|Reward"),
    "unpaired": re.compile(r"KTO|BCO"),
    "stepwise": re.compile(r"PRM"),
    "chat": re.compile(r"GKD"),
}
_AS_CHAT = {"text": "chat", "preference": "chat-preference", "prompt": "chat-prompt"}
_GIVEN_TO_REWARDS = {"self", "prompts", "completions", "completion_ids", "trainer_state"}
_SPLITS = ("train", "validation", "test")

#: Begins the name of a folder in which an empty file holds the place of missing data.
EMPTY = "missing-data-"

_arguments: list[str] = []
#: The path that was posted, for each such file or folder.
posted: dict[str, str] = {}


def is_empty_stand_in(name: str) -> bool:
    return f"/{EMPTY}" in name and os.path.isfile(name) and not os.path.getsize(name)


def posted_name(name: str) -> str:
    return posted.get(name) or posted.get(os.path.dirname(name), name)


def note_trainer(arguments: type) -> None:
    _arguments.extend(each.__name__ for each in arguments.__mro__)


def _usual_form() -> str:
    """Data is often loaded first, so the names that the script has imported count too."""
    names = [name for _, frame in callers() for name in list(frame.f_globals)]
    imported = [name for name in names if re.fullmatch(r"[A-Z]\w+(Trainer|Config)", name)]
    for group in (_arguments, imported):
        for form, pattern in _TRAINERS.items():
            if any(map(pattern.match, group)):
                return "chat-prompt" if form == "prompt" and _rewards_messages() else form
        if any(name.startswith("SFT") for name in group):
            break
    return "text"


def _rewards_messages() -> bool:
    """Whether the rewards take a completion for a list of messages, as trl's own do."""
    return bool(re.search(r"""\[(0|-1)\]\[["']content|trl\.rewards""", _posted_text()))


def _posted_text() -> str:
    """A reward is defined in the script, or named in its arguments."""
    return "".join([source_of(sys.argv[0]), *sys.argv])


def _read_by_rewards() -> list[str]:
    """trl passes each column of a prompt to the rewards, as an argument of that name."""
    source = _posted_text()
    signatures = re.findall(r"def \w+\(([^)]*\bcompletions\b[^)]*)\*\*\w+\s*,?\s*\)", source)
    names = {name for each in signatures for name in re.findall(r"(?:^|,)\s*(\w+)", each)}
    names |= {"solution"} if "accuracy_reward" in source else set()
    return sorted(names - _GIVEN_TO_REWARDS)


def _insisted_on() -> list[str]:
    """A script that knows several layouts tests for the columns of each. It gets the first."""
    source = _posted_text()
    tests = re.findall(r"(?m)^ *if (.* in .*\bcolumn_names\b.*):$", source)
    insists = re.search(r"raise \w+\(.*column", source)
    layouts = (re.findall(r"""["'](\w+)["'] in """, each) for each in tests if insists)
    return next((each for each in layouts if each and all(map(is_column, each))), [])


#: By form, what finds the further columns that a script needs from the start.
_MORE_COLUMNS = {"prompt": _read_by_rewards, "chat-prompt": _read_by_rewards, "text": _insisted_on}


def chosen_for(plan: Plan, names: list[str]) -> str | None:
    """What ``--data`` says of a data set with these names. A path's last part will do."""
    spellings = (each for name in names for each in (name, os.path.basename(name)))
    return next((plan.data[each] for each in spellings if each in plan.data), None)


def rows_for(name: str, choice: str, forms: dict[str, list[Row]] | None = None) -> list[Row]:
    """The rows of a form or of a file. A framework may have ``forms`` of its own."""
    if choice in FORMS:
        note(f"{ROWS:,} made-up rows of the form '{choice}' stand in for the data {name}")
        mark(MADE_UP)
        own = (forms or {}).get(choice.removeprefix("chat-"))
        return own or rows(FORMS[choice], as_chat=choice.startswith("chat-"))
    note(f"the rows of {os.path.basename(choice)} stand in for the data {name}")
    own = read_rows(choice)
    return list(itertools.islice(itertools.cycle(own), max(ROWS, len(own))))


def write_rows(plan: Plan, found: list[Row], name: str, *, by_line: bool = False) -> str:
    """Write rows in the format of a file of this name, and return the path."""
    file = Path(tempfile.mkdtemp(prefix="data-", dir=plan.scratch), os.path.basename(name))
    with file.open("w", encoding="utf-8", newline="") as stream:
        if file.suffix in (".csv", ".tsv"):
            delimiter = "," if file.suffix == ".csv" else "\t"
            writer = csv.DictWriter(stream, list(found[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(found)
        elif file.suffix == ".json" and not by_line:
            json.dump(found, stream)
        elif file.suffix == ".txt" and list(found[0]) == ["text"]:
            stream.writelines(f"{row['text']}\n" for row in found)
        else:
            stream.writelines(f"{json.dumps(row)}\n" for row in found)
    return str(file)


def cannot_be_had(error: Exception, names: list[str]) -> bool:
    """Whether loading failed for want of the data, and not on data that is here."""
    classes = " ".join(each.__name__ for each in type(error).__mro__)
    is_absent = isinstance(error, OSError) or re.search(r"HTTP|Connect|Timeout|Validation", classes)
    return bool(is_absent or not any(os.path.exists(name) for name in names)) and not isinstance(
        error, Zero3Error | TypeError | ImportError
    )


def _has_other_source() -> bool:
    """Whether the script catches the error and loads its data anew, as after trying a cache."""
    return any("load_dataset(" in ast.unparse(each) for each in script_handlers())


def install(plan: Plan) -> None:
    @patching.wrap("stand-in-data")
    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        files = columns.strings_in([call.get("data_files"), call.get("data_dir")])
        names = [*files, *columns.strings_in([call.get("path"), call.get("dataset_path")])]
        if not (choice := chosen_for(plan, names)):
            try:
                # A blanked path would mean every file in the current folder.
                if "" not in files and names == [*map(posted_name, names)]:
                    return wrapped(*args, **kwargs)
            except Exception as error:
                if not cannot_be_had(error, names) or _has_other_source():
                    raise
        name, usual = posted_name(names[0]) or "''", _usual_form()
        choice = choice or plan.data.get(ANY)
        for media in (diffusion_inputs, sounds):
            if usual == "text" and choice in (None, *IMAGE_FORMS) and media.is_in_use():
                (data := media.table(name)).info.description = columns.MARK
                return _as_asked(data, call)
        form, every = images.choose(choice, _AS_CHAT.get(usual, usual), name)
        choice = form if every else choice or usual
        found = rows_for(name, choice)
        if more := _MORE_COLUMNS.get(choice, list)():
            found = [row | other for row, other in zip(found, rows(more), strict=True)]
        if not plan.steps and choice in FORMS:
            note(f"with no step limit, load_dataset gives the first {FEW_ROWS} of those rows")
            found = found[:FEW_ROWS]
        data = _table(found)
        data = images.as_column(plan, data, every) if every else data
        data.info.description = columns.MARK if choice in FORMS else ""
        return _as_asked(data, call)

    columns.install()


def _table(found: list[Row]) -> Any:
    import datasets

    names = dict.fromkeys(column for row in found for column in row)
    try:
        return datasets.Dataset.from_dict(
            {name: [row.get(name) for row in found] for name in names}
        )
    except (ValueError, TypeError) as error:
        raise Zero3Error(f"--data: a column has values of several kinds ({error})") from None


def _as_asked(data: Any, call: dict[str, Any]) -> Any:
    """As a stream, or under the names of splits, if the call would have given that."""
    import datasets

    whole = datasets.DatasetDict
    if call.get("streaming"):
        data, whole = data.to_iterable_dataset(num_shards=8), datasets.IterableDatasetDict
    if split := call.get("split"):
        if isinstance(split, dict):
            return whole(dict.fromkeys(split, data))
        return [data] * len(split) if isinstance(split, list | tuple) else data
    files = call.get("data_files")
    splits = files if isinstance(files, dict) else ["train"] if files is not None else _SPLITS
    if "dataset_path" in call and not _is_split_next():
        return data
    return whole(dict.fromkeys(splits, data))


def _is_split_next() -> bool:
    """Whether the script takes what ``load_from_disk`` gives for several splits."""
    frame = next(frame for _, frame in callers())
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :]
    name = re.match(r"\s*([\w.]+)\s*=", lines[0]) if lines else None
    owner = re.escape(name[1]) if name else r"\)"
    return bool(re.search(rf"""({owner}|load_from_disk\(.*\))\[["']train""", "".join(lines)))
