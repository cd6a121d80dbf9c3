"""The master weights of an optimizer that was offloaded to NVMe.

Its rank file has an empty tensor for each swapped sub-group. DeepSpeed copies the
swap files into the tag: raw values, with padding at the end.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_zero3.weights import partitions
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.findings import finding
from pytest_zero3.weights.formats.files import damaged
from pytest_zero3.weights.formats.rank_files import RANK_FILE, RankFile, section
from pytest_zero3.weights.mapped import map_file
from pytest_zero3.weights.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor

_FOLDER = "offloaded_tensors"
#: In a tag. The files of the optimizer's state begin with its name.
SWAPPED_WEIGHTS = f"{_FOLDER}/**/[0-9]*.tensor.swp"


def is_swapped(file: RankFile) -> bool:
    offload = section(file.content, "ds_config", "zero_optimization", "offload_optimizer")
    return offload.get("device") == "nvme"


def _path(file: RankFile, flat: Tensor | Stored) -> Path:
    name = partitions.swap_name(flat.attributes if isinstance(flat, Stored) else vars(flat))
    match = RANK_FILE.fullmatch(file.path.name)
    if not (match and re.fullmatch(r"[\d_]+", name)):
        raise damaged(file.path, "an empty partition", "the name of its swap file")
    folder, name = file.path.with_name(_FOLDER), f"{name}.tensor.swp"
    # Before 0.18 all ranks had one folder, and each but the first to make it crashed.
    if file.stated_world_size == 1 and (folder / name).is_file():
        return folder / name
    return folder / f"rank{int(match['rank']):02d}" / name


def read_swapped(file: RankFile, flat: Tensor | Stored, length: int) -> tuple[RankFile, Stored]:
    """The swap file for which this empty tensor of an optimizer's file stands, and its values."""
    path, empty = _path(file, flat), file.stored(flat)
    if not path.is_file():
        raise Damaged(finding("missing-file", "a swap file is missing", path=path))
    if (size := path.stat().st_size) < (needed := length * empty.itemsize):
        raise damaged(path, f"{size:,} bytes", f"at least {needed:,}")
    data = map_file(path)
    values = Stored(data[:needed], (length,), empty.dtype, empty.itemsize, data, mapping=data)
    return RankFile(path, {}), values
