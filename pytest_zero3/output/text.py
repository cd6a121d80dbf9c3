"""Keep other people's words from being read as markup, terminal codes or shell syntax."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def without_control_codes(text: str) -> str:
    return _CONTROL.sub("", text)


def plain(text: str) -> str:
    """Remove control codes, and the password or token of any web address."""
    return re.sub(r"(https?://)[^/\s@]+@", r"\1", without_control_codes(text))


def first_line(text: str, limit: int = 200) -> str:
    line = next(iter(plain(text).strip().splitlines()), "")
    return line if len(line) <= limit else line[: limit - 3] + "..."


def command_line(words: Iterable[str]) -> str:
    return shlex.join(plain(word) for word in words)


def markdown_text(text: str) -> str:
    """Escape text as one line of Markdown that shows as it is, also inside a table."""
    line = " ".join(plain(text).split())
    # An underscore inside a word starts no emphasis, and scenario names are full of them.
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def markdown_block(text: str, language: str = "") -> str:
    text = plain(text).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def markdown_table(header: Iterable[str], rows: Iterable[Iterable[str]], align: str = "---") -> str:
    """Make a table of cells that are Markdown already. `align` is for all columns but the first."""
    head = list(header)
    lines = [head, ["---", *[align] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def web_link(url: object) -> str | None:
    """Return `url` if it is a web address that is safe in a link, and otherwise None."""
    return str(url) if re.fullmatch(r"https?://[\w./#?=&%:+~-]+", str(url)) else None


def printable(text: str) -> str:
    """Spell out control characters, so that none reaches a terminal and none goes unseen."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
