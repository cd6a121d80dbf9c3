"""What every reader does with a file before trusting it."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plural, printable
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.findings import finding

HEADER_LIMIT = 100_000_000
"""The most bytes of JSON read from one file. safetensors sets the same limit on its header."""


def refuse(path: object, problem: str) -> Zero3Error:
    """Make the error for a file that can get no verdict. Its message is one line."""
    return Zero3Error(printable(f"{path}: {problem}"))


def unreadable(path: object, error: OSError) -> Zero3Error:
    return refuse(path, f"cannot read it ({error.strerror or error}); check the path and its mode")


def damaged(path: Path, found: str, expected: str | None = None) -> Damaged:
    return Damaged(finding("damaged-file", path=path, found=found, expected=expected))


def describe_exception(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def peek(path: Path) -> tuple[bytes, int]:
    """Return a file's first bytes and size. Raises if it is missing, empty or an LFS pointer."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise refuse(path, "not a regular file; give a checkpoint's file or folder")
        with open(path, "rb") as file:
            head = file.read(64)
    except FileNotFoundError:
        found = "a broken link" if path.is_symlink() else None
        raise Damaged(finding("missing-file", path=path, found=found)) from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not head:
        raise damaged(path, plural(0, "byte"))
    if b"version https://git-lfs" in head[:32]:
        raise Damaged(finding("lfs-pointer", path=path))
    return head, status.st_size


@contextmanager
def native_name(path: Path) -> Iterator[str]:
    """A name by which native code can open the file. It takes none that is not UTF-8."""
    if str(path).isprintable():
        yield str(path)
        return
    with open(path, "rb") as file:
        yield f"/dev/fd/{file.fileno()}"


def read_text(path: Path, errors: str = "strict") -> str:
    if peek(path)[1] > HEADER_LIMIT:
        raise refuse(
            path, f"larger than the limit of {HEADER_LIMIT:,} bytes; is it the right file?"
        )
    # As transformers, peft and DeepSpeed read theirs. What they cannot load is not sound.
    try:
        return path.read_text(encoding="utf-8", errors=errors)
    except UnicodeDecodeError as error:
        raise damaged(path, describe_exception(error), "text in UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, describe_exception(error), "JSON") from None
    if not isinstance(content, dict):
        raise damaged(path, f"a {type(content).__name__}", "a JSON object")
    return content
