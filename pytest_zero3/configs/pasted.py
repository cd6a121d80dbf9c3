"""Text as people paste it from a web page and save it from any editor."""

from __future__ import annotations

import os
import re
from typing import Any

from pytest_zero3.errors import Zero3Error

#: The most bytes read from a config or a version text.
LIMIT = 1_000_000

#: What editors, Notepad and PowerShell's ``>`` write.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_FENCE = re.compile(r"^[ \t]*(```+|~~~+)[^\n]*\n(.*?)(?:^[ \t]*\1|\Z)", re.DOTALL | re.MULTILINE)


def read(path: str | os.PathLike[str]) -> str:
    """Read a file, with ``\\n`` line ends and without the invisible characters of web pages."""
    from charset_normalizer import from_bytes

    try:
        with open(path, "rb") as file:
            data = file.read(LIMIT + 1)
    except OSError as error:
        raise Zero3Error(f"{path}: {error.strerror}; check the path") from None
    if len(data) > LIMIT:
        raise Zero3Error(f"{path} is over the limit of {LIMIT:,} bytes; is it the right file?")
    # No threshold: a log full of symbols is still text.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"))
    # Valid UTF-8 is no accident, however unlikely its characters look.
    plain = (each for each in readings if each.encoding == "utf_8" and "\0" not in str(each))
    decoded = next(plain, readings.best())
    if decoded is None or "\0" in str(decoded):
        raise Zero3Error(f"{path} is not text; is it the right file?")
    text = re.sub(r"[\ufeff\u200b]|\x1a\Z|\x1b\[[0-9;]*m", "", str(decoded))
    return re.sub(r"\r+\n|\r", "\n", text).replace("\xa0", " ")


def unfenced(text: str) -> str:
    """Take what is inside the code fence, if there is one. Line numbers stay as they were."""
    blocks = [block for block in _FENCE.finditer(text) if block[2].strip()]
    if len(blocks) > 1:
        raise ValueError(f"it has {len(blocks)} code blocks, and only one can be the config")
    if not blocks:
        return re.sub(r"^[ \t]*```+[ \t]*$", "", text, flags=re.MULTILINE)
    return "\n" * text.count("\n", 0, blocks[0].start(2)) + blocks[0][2]


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dictionary, and raise ``ValueError`` if a key has two different values."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        found[key] = value
    return found
