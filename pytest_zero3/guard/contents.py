"""What the last save left at a path: exports, a tag of rank files, or both."""

from __future__ import annotations

import os
import zlib
from collections.abc import Container
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from pytest_zero3.guard.live import Live
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.checkpoint import Checkpoint, NothingSaved
from pytest_zero3.weights.choose import main_weights
from pytest_zero3.weights.discover import discover
from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats.sharded import read_sharded, shards_of


class Listing(TypedDict):
    """What one rank sees. Paths are relative to the one that was given."""

    #: Each export, with the adapter that it must be, or None for the whole model.
    exports: dict[str, str | None]
    #: Equal on the ranks that see the same exports, and changed by writing them again.
    exports_mark: int
    tag: str | None
    tag_mark: int
    findings: list[dict[str, Any]]


class Contents(NamedTuple):
    listing: Listing
    exports: dict[str, Checkpoint]


def contents_of(path: Path, live: Live) -> Contents:
    listing: Listing = {
        "exports": {},
        "exports_mark": 0,
        "tag": None,
        "tag_mark": 0,
        "findings": [],
    }
    try:
        found = discover(path)
    except NothingSaved as nothing:
        listing["findings"].append(asdict(nothing.finding))
        return Contents(listing, {})
    home, found = _last_save(path, found, live.manifest.adapters)
    tags = [each.path for each in found if each.is_raw]
    findings = [fault for each in found if each.path.name == "latest" for fault in _faults(each)]
    exports = [each for each in found if not each.is_raw and each.path.name != "latest"]
    if tags:  # `latest` is not asked, as a save need not write it.
        exports = [each for each in exports if each.is_standard]
        tag = max(tags, key=lambda tag: max(each.stat().st_mtime_ns for each in tag.iterdir()))
        listing["tag"], listing["tag_mark"] = os.path.relpath(tag, path), _mark(list(tag.iterdir()))
    plan, lost = live.for_exports.assign(home, exports) if exports else ({}, [])
    message = "an adapter of the model was not saved"
    findings += [finding("missing-file", message, path=folder) for folder in lost]
    chosen = {os.path.relpath(each.path, path): each for each in exports if each.path in plan}
    listing["exports"] = {name: plan[each.path] for name, each in chosen.items()}
    listing["exports_mark"] = _mark([file for each in chosen.values() for file in _files(each)])
    listing["findings"] = [asdict(each) for each in findings]
    return Contents(listing, chosen)


def _last_save(
    path: Path, found: list[Checkpoint], adapters: Container[str]
) -> tuple[Path, list[Checkpoint]]:
    """The folder of the save, which is the newest below the path if none is at its top."""

    def saved_in(home: Path) -> list[Checkpoint]:
        return [
            each
            for each in found
            if each.folder == home
            or (each.folder.parent == home and (each.is_raw or each.folder.name in adapters))
        ]

    if not path.is_dir():
        return path, found
    if here := saved_in(path):
        return path, here
    newest = main_weights(path, found)[0].path.parent
    return newest, saved_in(newest)


def _faults(absent: Checkpoint) -> list[Finding]:
    try:
        absent.read()
    except Damaged as damage:
        return damage.findings
    return []


def _files(export: Checkpoint) -> list[Path]:
    shards = shards_of(export.path) if export.reader is read_sharded else ()
    return [export.path, *(export.folder / name for name in shards)]


def _mark(files: list[Path]) -> int:
    stats = [(file.name, os.stat(file)) for file in sorted(files) if file.exists()]
    return zlib.crc32(ascii([(n, s.st_size, s.st_mtime_ns) for n, s in stats]).encode())
