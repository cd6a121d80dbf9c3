"""Text as people paste it from a web page and save it from any editor."""

from __future__ import annotations

import codecs
import json
import os
import re
from typing import Any

from pytest_zero3.errors import Zero3Error

#: The most bytes read from a config or a version text.
LIMIT = 1_000_000

_FENCE = re.compile(r"^[ \t]*(```+|~~~+)[^\n]*\n(.*?)(?:^[ \t]*\1|\Z)", re.DOTALL | re.MULTILINE)
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LOOSE = re.compile(
    rf"{_STRING}|'[^'\n]*'|[\u201c\u201d][^\u201c\u201d\n]*[\u201c\u201d]"
    r"|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)|\b(?:True|False|None)\b",
    re.DOTALL,
)
_SPARE_COMMA = re.compile(rf"({_STRING})|,(?=\s*(?:[}}\]]|\Z))")
_WORDS = {"True": "true", "False": "false", "None": "null"}


def read(path: str | os.PathLike[str]) -> str:
    """With ``\\n`` line ends, and without a BOM or the odd spaces that web pages have."""
    try:
        with open(path, "rb") as file:
            data = file.read(LIMIT + 1)
    except OSError as error:
        raise Zero3Error(f"{path}: {error.strerror}; check the path") from None
    if len(data) > LIMIT:
        raise Zero3Error(f"{path} is over the limit of {LIMIT:,} bytes; is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    text = re.sub(r"[\ufeff\u200b]|\x1a\Z|\x1b\[[0-9;]*m", "", text)
    if "\0" in text:
        raise Zero3Error(f"{path} is not text; is it the right file?")
    return re.sub(r"\r+\n|\r", "\n", text).replace("\xa0", " ")


def unfenced(text: str) -> str:
    """What is inside the code fence, if there is one, on the lines where it was."""
    blocks = [block for block in _FENCE.finditer(text) if block[2].strip()]
    if len(blocks) > 1:
        raise ValueError(f"it has {len(blocks)} code blocks, and only one can be the config")
    if not blocks:
        return re.sub(r"^[ \t]*```+[ \t]*$", "", text, flags=re.MULTILINE)
    return "\n" * text.count("\n", 0, blocks[0].start(2)) + blocks[0][2]


def loose_json(text: str) -> Any:
    """JSON with comments and trailing commas, or a Python dict. Raises ``ValueError``."""

    def strict(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] in "/#":
            return re.sub(r"[^\n]", " ", token)
        return json.dumps(token[1:-1]) if token[0] in "'\u201c\u201d" else _WORDS.get(token, token)

    text = _SPARE_COMMA.sub(lambda match: match[1] or " ", _LOOSE.sub(strict, text))
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        found[key] = value
    return found
