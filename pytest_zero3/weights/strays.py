"""Files beside a model that only look like weights, and so say nothing about it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.checkpoint import INDEX, PREFERRED, Checkpoint
from pytest_zero3.weights.formats.archives import entries
from pytest_zero3.weights.formats.files import peek
from pytest_zero3.weights.formats.sharded import read_file, shards_of
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.formats.unpickle import is_torch_file

#: A file so named was meant to hold weights, whatever it holds.
_MEANT = re.compile(
    r"model|weight|adapter|(?<!non_)lora|ema\b|state_dict|checkpoint|\.ckpt|proj|head|last|best"
    r"|final|epoch|step",
    re.IGNORECASE,
)
_EMPTY_DICT_BYTES = 4096


def strays(found: list[Checkpoint]) -> dict[Path, str]:
    """The checkpoints to pass over, each with what it is. Without a model there are none."""
    if not any(each.is_standard for each in found):
        return {}
    names: dict[Path, list[str]] = {}
    for each in found:
        names.setdefault(each.folder, []).append(each.path.name)
    reasons = {
        each.path: _not_fetched(each.path, names[each.folder])
        or (each.reader is read_file and _unrelated(each.path, names[each.folder]))
        for each in found
        if not each.is_raw
    }
    return {path: reason for path, reason in reasons.items() if reason}


def _not_fetched(path: Path, beside: list[str]) -> str | None:
    """A second copy that loaders do not prefer, of which a download or clone took no data."""
    first = next((name for name in PREFERRED if name in beside), path.name)
    if first == path.name or first.startswith("adapter") != path.name.startswith("adapter"):
        return None
    if INDEX.fullmatch(path.name) and (shards := shards_of(path)):
        if all(not os.path.lexists(f := path.parent / name) or _is_pointer(f) for name in shards):
            return f"an index of files that are not here; loaders take {first}"
    elif path.name in PREFERRED and _is_pointer(path):
        return f"a Git LFS pointer; loaders take {first}"
    return None


def _is_pointer(path: Path) -> bool:
    try:
        peek(path)
    except Damaged as damage:
        return damage.findings[0].code == "lfs-pointer"
    except Zero3Error:
        pass
    return False


def _unrelated(path: Path, beside: list[str]) -> str | None:
    if path.name in PREFERRED or path.suffix == ".safetensors":
        return None
    try:
        head, size = peek(path)
        inside = {entry.filename.rpartition("/")[2] for entry in entries(path)}
        if "constants.pkl" in inside:
            return "a TorchScript program"
        # CTranslate2 and others name their own format model.bin.
        is_export = path.name == "model.bin" and any(name in PREFERRED for name in beside)
        if _MEANT.search(path.name) and not is_export:
            return None
        # Zeros are what a save leaves that never wrote its data.
        if (any(head) and not is_torch_file(head)) or (inside and "data.pkl" not in inside):
            return "not a torch file"
        if size < _EMPTY_DICT_BYTES and not read_file(path):
            return "an empty dict"
    except (Damaged, NotWeights, Zero3Error):  # Reported when it is judged.
        pass
    return None
