"""Writes safetensors files a stretch at a time, and reads them back.

safetensors' own writer wants every tensor of a file in memory at once.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Spec
from pytest_zero3.weights.choose import read_one
from pytest_zero3.weights.discover import discover
from pytest_zero3.weights.formats.safetensors_file import DTYPES
from pytest_zero3.weights.rescue.plan import Entries, Entry, Export
from pytest_zero3.weights.streaming import stretches

_CODES = {name: code for code, name in DTYPES.items()}


def size_of(entries: Entries) -> int:
    return sum(each.spec.bits // 8 for each in entries.values())


def _shards(entries: Entries, most: int) -> Iterator[Entries]:
    shard: Entries = {}
    size = 0
    for key, entry in entries.items():
        if shard and size + entry.spec.bits // 8 > most:
            yield shard
            shard, size = {}, 0
        shard[key] = entry
        size += entry.spec.bits // 8
    yield shard


@dataclass
class Writer:
    folder: Path
    shard_size: int
    #: Is told the stage of the work, and the bytes done in it.
    progress: Callable[[str, int], None]
    #: The keys that held NaN or infinity.
    non_finite: list[str] = field(default_factory=list)
    _done: Counter[str] = field(default_factory=Counter)

    def _advance(self, stage: str, size: int) -> None:
        self._done[stage] += size
        self.progress(stage, self._done[stage])

    def write(self, export: Export) -> Path:
        """Write one export, and return the file that a loader starts from."""
        file = self.folder / export.file
        file.parent.mkdir(exist_ok=True)
        can_shard = export.config is not None and not export.is_adapter
        shards = list(_shards(export.entries, self.shard_size)) if can_shard else [export.entries]
        if len(shards) == 1:
            self._write_file(file, export.entries)
            return file
        homes = {}
        for number, shard in enumerate(shards, 1):
            name = f"{file.stem}-{number:05}-of-{len(shards):05}{file.suffix}"
            self._write_file(file.with_name(name), shard)
            homes.update(dict.fromkeys(shard, name))
        index = file.with_name(f"{file.name}.index.json")
        content = {"metadata": {"total_size": size_of(export.entries)}, "weight_map": homes}
        index.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        return index

    def _write_file(self, path: Path, entries: Entries) -> None:
        # The widest dtypes go first, so that every tensor is aligned.
        order = sorted(entries, key=lambda key: -Spec((), entries[key].spec.dtype).bits)
        with open(path, "xb") as file:
            file.write(_header({key: entries[key].spec for key in order}))
            for key in order:
                is_finite = True
                for values in entries[key].stretches():
                    is_finite &= values.is_finite()
                    self._advance("writing", file.write(values.data.data))
                if not is_finite:
                    _require_no_overflow(key, entries[key])
                    self.non_finite.append(key)

    def read_back(self, export: Export, file: Path) -> None:
        """Raise unless a reader finds exactly the export there."""
        written = read_one(file, discover(file))
        if written.specs != {key: each.spec for key, each in export.entries.items()}:
            raise _differs(export, "its keys or shapes")
        for key, entry in export.entries.items():
            place = 0
            for values in entry.stretches():
                for _, found in stretches(written, key, place, place + len(values)):
                    if not found.has_bits_of(values):
                        raise _differs(export, key)
                place += len(values)
                self._advance("reading back", len(values.data))


def _header(specs: dict[str, Spec]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, spec in specs.items():
        if spec.dtype not in _CODES:
            raise Zero3Error(f"{key!r} is {spec.dtype}, for which safetensors has no type")
        offsets = [start, start := start + spec.bits // 8]
        header[key] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _require_no_overflow(key: str, entry: Entry) -> None:
    as_held = entry._replace(spec=entry.source.specs[entry.key])
    if all(values.is_finite() for values in as_held.stretches()):
        problem = f"{key!r} has values too large for {entry.spec.dtype}"
        raise Zero3Error(f"{problem}; give --dtype bfloat16 or --dtype float32")


def _differs(export: Export, what: str) -> Zero3Error:
    problem = f"{export.file} does not read back as it was written ({what})"
    return Zero3Error(f"{problem}; check the disk, and that no run is writing the checkpoint")
