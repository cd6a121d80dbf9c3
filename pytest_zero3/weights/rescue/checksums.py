"""Holds the weights in torch files to the checksums that ``torch.save`` stored with them.

torch checks none when it loads. Only the storages that are copied are read, and so not the
optimizer's moments, which are two thirds of a rank's file.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from functools import cache
from threading import Event

from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats import archives
from pytest_zero3.weights.rescue.plan import Entry
from pytest_zero3.weights.stored import Stored
from pytest_zero3.weights.streaming import in_files

_BLOCK = 1 << 22


def failed_checksums(entries: Iterable[Entry], stop: Event) -> list[Finding]:
    """Find the files in which a storage of these entries has changed. ``stop`` ends it early."""
    stored = cache(lambda path: {(each.file_size, each.CRC) for each in archives.entries(path)})
    storages = {
        data.ctypes.data: (data, piece, entry.key)
        for entry in entries
        for piece in in_files(entry.source, entry.key)
        if piece.path in entry.source.torch_files and len(piece.values)
        if (data := piece.values.storage) is not None
    }
    failed = {}
    for data, piece, key in storages.values():
        whole, checksum = Stored(data, data.shape, "uint8", 1, mapping=piece.values.mapping), 0
        for start in range(0, len(whole), _BLOCK):
            if stop.is_set():
                return []
            block = whole[start : start + _BLOCK]
            checksum = zlib.crc32(block.data.data, checksum)
            block.release()
        # Writers that skip the checksums leave them at 0.
        if stored(piece.path).isdisjoint({(len(data), checksum), (len(data), 0)}):
            found = f"a failed checksum in the data around {key}"
            failed[piece.path] = finding("damaged-file", path=piece.path, found=found)
    return list(failed.values())
