"""Telling the user's own code from that of libraries, in a stack."""

from __future__ import annotations

import linecache
import os
import sysconfig
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_LIBRARY_FOLDERS = (os.path.realpath(sysconfig.get_path("stdlib")) + os.sep, f"{PACKAGE}{os.sep}")


@cache
def is_installed(filename: str) -> bool:
    """Whether it is in a site-packages folder, as the packages that a stack links to are."""
    return "-packages/" in os.path.realpath(filename)


@cache
def is_users(filename: str) -> bool:
    if filename.startswith("<"):
        return False
    filename = os.path.realpath(filename)
    if filename.startswith(f"{PACKAGE}/suite/"):
        return True
    return not is_installed(filename) and not filename.startswith(_LIBRARY_FOLDERS)


def source_of(*files: str) -> str:
    """Their code, each file's once. One that cannot be read has none."""
    return "".join(line for file in dict.fromkeys(files) for line in linecache.getlines(file))
