"""What a torch file's zip archive records besides its content."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

_BLOCK = 1 << 22


def entries(path: Path) -> list[zipfile.ZipInfo]:
    """The archive's entries, or none if the file is not an archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, ValueError, OSError, EOFError, RuntimeError):
        return []


def saved_as(path: Path) -> str | None:
    """The file's stem when it was written. torch names the archive's one folder after it."""
    return next((entry.filename.partition("/")[0] for entry in entries(path)), None)


def failed_checksum(path: Path) -> str | None:
    """The first entry whose bytes are not the ones written. torch itself does not check."""
    # Writers that skip the checksums leave them at 0.
    if not (stated := [entry for entry in entries(path) if entry.CRC]):
        return None
    with zipfile.ZipFile(path) as archive:
        for entry in stated:
            try:
                with archive.open(entry) as file:
                    while file.read(_BLOCK):
                        pass
            except (zipfile.BadZipFile, EOFError, ValueError, zlib.error):
                return entry.filename
    return None
