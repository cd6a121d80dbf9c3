"""Loading a torch file without running anything in it.

torch's weights-only load does the work. Any class or function that it would refuse is bound to an
inert stand-in, and so is neither imported nor called.
"""

from __future__ import annotations

import errno
import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.formats import archives
from pytest_zero3.weights.formats.files import (
    damaged,
    describe_exception,
    native_name,
    peek,
    refuse,
)
from pytest_zero3.weights.formats.pickled_names import Names, pickled_names
from pytest_zero3.weights.mapped import copy_out, map_file

if TYPE_CHECKING:
    from torch import Tensor

# Bound from the start, which spares most files a search for their names.
_USUAL: Names = dict.fromkeys(
    (
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
    )
)
# These would be inert here too, but a file that names them is no mere checkpoint.
RUNS_COMMANDS = re.compile(
    r"(os|posix|nt|sys|subprocess|runpy|socket|shutil)\.[\w.]+"
    r"|(builtins|_?io)\.(eval|exec|compile|open|__import__)"
)
_SHARDED = re.compile(r"torch\.distributed\..*\.(DTensor|ShardedTensor)")
_OLD_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, 2)[2:-1]


class Inert:
    """Stands in for an object, and keeps nothing of it."""

    def __init__(self, *_: object) -> None:
        pass

    def __new__(cls, *_: object) -> Inert:
        return super().__new__(cls)

    def __setstate__(self, _: object) -> None:
        pass


# torch fills only true dicts and lists with items.
class _AsDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _AsList:
    def __new__(cls, *_: object) -> Any:
        return []


_STAND_INS: dict[type | None, type] = {None: Inert, dict: _AsDict, list: _AsList}


def is_torch_file(head: bytes) -> bool:
    """Whether a file starts as torch's do, or as one of them that was cut very short."""
    if head.startswith(pickle.PROTO):
        return _OLD_MAGIC in head[:32] or _OLD_MAGIC.startswith(head[2:])
    return b"PK\3\4".startswith(head[:4])


def unpickle(path: Path) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The file's content, and the function with which to copy a tensor out of it."""
    head, size = peek(path)
    if not is_torch_file(head):
        raise damaged(path, f"{size:,} bytes that start with {head[:12]!r}", "a torch file")
    mappable = head.startswith(b"PK") and can_map(path, size)

    import torch

    names = _USUAL
    while True:
        try:
            return _load(path, names, mappable), copy_out if mappable else torch.clone
        except pickle.UnpicklingError as error:
            if names is not _USUAL:
                raise _rejected(path, error) from None
            names = _names_in(path, size)
        except Exception as error:  # Corrupt bytes surface as almost any exception.
            if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
                raise refuse(
                    path, "too large to load here; use a machine with more memory"
                ) from None
            if any("_rebuild_from_type" in name for name in names):
                raise refuse(
                    path, "it holds tensors of a class of their own; save plain tensors"
                ) from None
            raise damaged(path, f"{size:,} bytes ({describe_exception(error)})") from None


def _load(path: Path, names: Names, mappable: bool) -> Any:
    import torch

    # torch keeps what it allows by itself, whatever is bound here.
    bound: list[Any] = [(_STAND_INS[kind], name) for name, kind in names.items()]
    with warnings.catch_warnings(), torch.serialization.safe_globals([Inert, *bound]):
        warnings.simplefilter("ignore")
        try:
            with native_name(path) as name:
                return torch.load(name, map_location="cpu", weights_only=True, mmap=mappable)
        except RuntimeError as error:
            if "unable to mmap" not in str(error):
                raise
        # The file is larger than memory. This is the same load, from a read-only mapping.
        storage = torch.from_numpy(map_file(path)).untyped_storage()
        with open(path, "rb") as file, torch.serialization._open_zipfile_reader(file) as archive:
            safe = torch._weights_only_unpickler
            return torch.serialization._load(
                archive, "cpu", safe, overall_storage=storage, encoding="utf-8"
            )


def _names_in(path: Path, size: int) -> Names:
    try:
        names = pickled_names(path)
    except (ValueError, zipfile.BadZipFile) as error:
        raise damaged(path, f"{size:,} bytes ({describe_exception(error)})") from None
    for name in names:
        if RUNS_COMMANDS.fullmatch(name):
            problem = f"loading it would run {name[:100]}, which is not on the allow-list"
            raise refuse(path, f"{problem}; save a plain state dict, or safetensors")
        if match := _SHARDED.fullmatch(name):
            raise refuse(
                path,
                f"it holds {match[1]}s, as FSDP and tensor parallelism make, and only ZeRO's "
                "partitions can be judged; save a full state dict and check that",
            )
    return names


def can_map(path: Path, size: int) -> bool:
    """Whether an archive's tensors can be used where they lie."""
    if not (entries := archives.entries(path)):
        raise damaged(path, f"{size:,} bytes of an incomplete zip archive")
    if any(entry.filename.endswith("/constants.pkl") for entry in entries):
        raise refuse(path, "a TorchScript program; save its state_dict() instead")
    stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
    # "little" and "big" differ in length, and reading them would fail where there is no checksum.
    orders = [entry.file_size for entry in entries if entry.filename.endswith("/byteorder")]
    return stored and orders in ([], [len(sys.byteorder)])


def _rejected(path: Path, error: pickle.UnpicklingError) -> Exception:
    """The error for a sound pickle that torch still does not take, as one of a later protocol."""
    reason = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0][:160]
    return refuse(
        path,
        f"a weights-only load cannot read it ({reason or describe_exception(error)}); "
        "save a plain state dict with torch.save's defaults, or safetensors",
    )
