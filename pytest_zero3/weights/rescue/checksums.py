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
from pytest_zero3.weights.formats.mapped import release
from pytest_zero3.weights.rescue.plan import Entry
from pytest_zero3.weights.streaming import in_files

_BLOCK = 1 << 22


def failed_checksums(entries: Iterable[Entry], stop: Event) -> list[Finding]:
    """Find the files in which a storage of these entries has changed. ``stop`` ends it early."""
    import torch

    stored = cache(lambda path: {(each.file_size, each.CRC) for each in archives.entries(path)})
    storages = {
        piece.values.untyped_storage().data_ptr(): (piece, entry.key)
        for entry in entries
        for piece in in_files(entry.source, entry.key)
        if piece.is_mapped and piece.path in entry.source.torch_files and len(piece.values)
    }
    failed = {}
    for piece, key in storages.values():
        data = torch.empty(0, dtype=torch.uint8).set_(piece.values.untyped_storage())
        checksum = 0
        for block in data.split(_BLOCK):
            if stop.is_set():
                return []
            checksum = zlib.crc32(block.numpy().data, checksum)
            release(block)
        # Writers that skip the checksums leave them at 0.
        if stored(piece.path).isdisjoint({(len(data), checksum), (len(data), 0)}):
            found = f"a failed checksum in the data around {key}"
            failed[piece.path] = finding("damaged-file", path=piece.path, found=found)
    return list(failed.values())
