"""The rows of stand-in data, and ``--data``, which chooses among them or names a file."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error

#: Each form's columns.
FORMS = {
    "text": ("text",),
    "chat": ("messages",),
    "preference": ("prompt", "chosen", "rejected"),
    "prompt": ("prompt",),
    "unpaired": ("prompt", "completion", "label"),
    "stepwise": ("prompt", "completions", "labels"),
    "chat-preference": ("prompt", "chosen", "rejected"),
    "chat-prompt": ("prompt",),
}
#: The trainer's usual form, with an image in every so many rows.
IMAGE_FORMS = {"images": 1, "some-images": 2}
#: The name that stands for every data set that cannot be had.
ANY = "*"
#: Enough for a script that packs them into long blocks, or splits a thousand off.
ROWS = 2048
#: What ``load_dataset`` gives a run with no step limit, which goes through every epoch.
FEW_ROWS = 64

Row = dict[str, Any]

_QUESTION = re.compile(r"prompt|question|instruction|input|query|problem|source", re.IGNORECASE)
_ANSWER = re.compile(r"chosen|completion|answer|output|response|solution|target|summary")
CLASS = re.compile(r"labels?|class|kto_tag", re.IGNORECASE)
CLASS_NAMES = ("no", "yes")
_NUMBER = re.compile(r"(.*_)?(id|idx|index|score|rating|reward|length)(_.*)?")
_DECIMAL = re.compile(r"-?\d{1,12}(\.\d+)?([eE][-+]?0?\d)?")
_USUAL = re.compile(
    f"{_QUESTION.pattern}|{_ANSWER.pattern}|rejected|conversations?|messages|text|content|context"
    "|title|label|id"
)
_TOKENS = re.compile(r"(.*_)?(input_ids|attention_mask)")


def cell(column: str, number: int, *, as_chat: bool = False) -> Any:
    """What a column of this name would hold in a row. It is short, to fit a tiny run's length."""
    a, b = number % 47, number // 47
    question, answer = f"add {a} and {b}", f"that is {a + b}"
    asked, told = {"role": "user", "content": question}, {"role": "assistant", "content": answer}
    if column == "conversations":
        return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    if column in ("messages", "conversation", "chat", "dialog", "dialogue"):
        return [asked, told]
    if column == "history":
        return [[question, answer]]
    if column == "completions":
        return [f"take {a}", answer]
    if _TOKENS.fullmatch(column):
        return [1 if column.endswith("mask") else 5 + (number + n) % 50 for n in range(16)]
    if column == "kto_tag":
        return bool(number % 2)
    if CLASS.fullmatch(column):
        return number % 2
    if _NUMBER.fullmatch(column):
        return number
    if "rejected" in column:
        told["content"] = answer = f"maybe {a * b + 1}"
    elif _QUESTION.search(column):
        return [asked] if as_chat and column == "prompt" else question
    elif not _ANSWER.search(column):
        return f"{question} {answer}"
    return [told] if as_chat and column in ("chosen", "rejected", "completion") else f" {answer}"


def is_column(name: str) -> bool:
    """Whether data sets often have a column of this name."""
    return bool(_USUAL.fullmatch(name))


def rows(columns: Sequence[str], *, as_chat: bool = False, speakers: bool = True) -> list[Row]:
    """Without ``speakers``, conversations are lists of messages, and not in ShareGPT's form."""
    like = {} if speakers else {"conversations": "messages"}
    return [
        {column: cell(like.get(column, column), number, as_chat=as_chat) for column in columns}
        | _judgement(tuple(columns), bool(number % 2))
        for number in range(ROWS)
    ]


def _judgement(columns: tuple[str, ...], is_good: bool) -> Row:
    """In two forms a label is a yes or a no, and not a class."""
    labels = {FORMS["unpaired"]: is_good, FORMS["stepwise"]: [True, is_good]}
    return {columns[-1]: labels[columns]} if columns in labels else {}


def parse_data(texts: Sequence[str]) -> dict[str, str]:
    """Read the values of ``--data``, each ``[NAME=]FORM`` or ``[NAME=]FILE``."""
    data = {}
    for text in texts:
        name, has_name, value = (part.strip() for part in text.rpartition("="))
        data[name if has_name else ANY] = value
    return data


def checked(data: Mapping[str, str | os.PathLike[str]], cwd: Path) -> dict[str, str]:
    """The same with absolute paths. A file that cannot be read is refused now, not in a rank."""
    found = {}
    for name, given in data.items():
        value = os.fspath(given)
        if value.lower() in FORMS | IMAGE_FORMS:
            value = value.lower()
        elif (cwd / value).is_file():
            read_rows(value := os.path.abspath(cwd / value))
        else:
            raise Zero3Error(
                f"--data: {value!r} is neither a file nor a form; "
                f"write NAME=FILE, or NAME=FORM with one of {', '.join(FORMS | IMAGE_FORMS)}"
            )
        found[name] = value
    return found


def read_rows(file: str) -> list[Row]:
    """The rows of a sample as people post one: JSON, JSON lines, CSV, or a text on each line."""
    suffix = Path(file).suffix.lower()
    try:
        text = pasted.read(file)
        text = pasted.unfenced(text) if text.lstrip().startswith("```") else text
        if suffix in (".csv", ".tsv"):
            found = _table(text)
        elif suffix in (".json", ".jsonl") or text.lstrip().startswith(("{", "[")):
            found = _json_rows(text)
        else:
            found = [{"text": line.strip()} for line in text.split("\n") if line.strip()]
        if not found:
            raise ValueError("it has no rows")
    except (ValueError, csv.Error, RecursionError) as error:
        raise Zero3Error(f"{file}: {error}; give rows as JSON, JSON lines, CSV or text") from None
    return found


def _json_rows(text: str) -> list[Row]:
    found, decoder, between = [], json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    place = 0
    while (place := between.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        value, place = decoder.raw_decode(text, place)
        found += value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in found):
        raise ValueError("its rows are not objects in braces")
    return found


def _table(text: str) -> list[Row]:
    text = re.sub(r"\Asep=.\n", "", text).strip("\n")  # Excel's note of the delimiter
    header = text.partition("\n")[0]
    delimiter = max(",;\t|", key=header.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    names = [name.strip() for name in lines[0][1]] if lines else []
    for number, cells in lines:
        if len(cells) != len(names):
            raise ValueError(f"line {number} has {len(cells)} cells, and the header {len(names)}")
        if any(each.strip() and not name for name, each in zip(names, cells, strict=True)):
            raise ValueError(f"line {number} has a value in a column without a name")
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise ValueError("two of its columns have one name")
    found: list[Row] = [
        {name: each.strip() for name, each in zip(names, cells, strict=True) if name}
        for _, cells in lines[1:]
    ]
    for name in filter(None, names):
        if all(_DECIMAL.fullmatch(row[name]) for row in found):
            kind = int if all(float(row[name]).is_integer() for row in found) else float
            found = [row | {name: kind(float(row[name]))} for row in found]
    return found
