"""Loading a torch file without running anything in it."""

from __future__ import annotations

import pickle
import pickletools
import re
import sys
import warnings
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.formats.files import damaged, describe_exception, peek, refuse
from pytest_zero3.weights.formats.mapped import copy_out

if TYPE_CHECKING:
    from torch import Tensor

# What trainers pickle beside the weights. None of it is imported or called: each name is bound
# to an inert class that keeps nothing.
_ALLOWED = re.compile(
    r"(deepspeed|lightning|lightning_fabric|pytorch_lightning|transformers|accelerate|peft|trl"
    r"|omegaconf|numpy|pathlib|datetime|typing|torch\.optim)\.[\w.]+"
    r"|argparse\.Namespace|types\.SimpleNamespace|collections\.defaultdict"
    r"|builtins\.(dict|list|tuple|frozenset|int|long|float|str|unicode|bool|range|slice)"
    # Python before 3.11.5 pickles a member of an enum, such as DeepSpeed's stage, as this call.
    r"|builtins\.getattr"
)
# Bound from the start, since each name that is met unbound costs another load.
_USUAL = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
_MOST_NAMES = 200


class _Inert:
    def __init__(self, *_: object) -> None:
        pass

    def __new__(cls, *_: object) -> _Inert:
        return super().__new__(cls)

    def __setstate__(self, _: object) -> None:
        pass


def _inert(name: str) -> Callable[..., object]:
    # torch fills only true dicts with items.
    if name.endswith((".AttributeDict", ".DotDict")):
        return OrderedDict
    return (lambda *_: {}) if name == "collections.defaultdict" else _Inert


def is_torch_file(head: bytes) -> bool:
    return head.startswith((b"PK", pickle.PROTO))


def unpickle(path: Path) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The file's content, and the function with which to copy a tensor out of it."""
    head, size = peek(path)
    if not is_torch_file(head):
        raise damaged(path, f"{size:,} bytes that start with {head[:12]!r}", "a torch file")
    mappable = head.startswith(b"PK") and _can_map(path, size)

    import torch

    names = list(_USUAL)
    while True:
        bound: list[Any] = [(_inert(name), name) for name in names]
        try:
            with warnings.catch_warnings(), torch.serialization.safe_globals(bound):
                warnings.simplefilter("ignore")
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        except pickle.UnpicklingError as error:
            names.append(_next_name(path, size, error, names))
        except Exception as error:  # Corrupt bytes surface as almost any exception.
            if isinstance(error, MemoryError) or "mmap" in str(error):
                raise refuse(
                    path, "too large to load here; use a machine with more memory"
                ) from None
            raise damaged(path, f"{size:,} bytes ({describe_exception(error)})") from None
        else:
            return content, copy_out if mappable else torch.clone


def _can_map(path: Path, size: int) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            if any(entry.filename.endswith("/constants.pkl") for entry in entries):
                raise refuse(path, "a TorchScript program; save its state_dict() instead")
            orders = [
                archive.read(each) for each in entries if each.filename.endswith("/byteorder")
            ]
    except (zipfile.BadZipFile, ValueError, OSError, EOFError, RuntimeError):
        raise damaged(path, f"{size:,} bytes of an incomplete zip archive") from None
    stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
    return stored and orders in ([], [sys.byteorder.encode()])


def _is_cut_short(path: Path) -> bool:
    """Whether a file in torch's old format ends inside one of its first four pickles."""
    with open(path, "rb") as file:
        try:
            for _ in range(4):
                if file.peek(1).startswith(pickle.PROTO):
                    deque(pickletools.genops(file), maxlen=0)
        except (ValueError, OverflowError, MemoryError):
            return True
    return False


def _next_name(path: Path, size: int, error: pickle.UnpicklingError, bound: list[str]) -> str:
    """Return the allowed class that stopped a load, to be made inert. Raises for other causes."""
    if _is_cut_short(path):
        raise damaged(path, f"{size:,} bytes that end inside a pickle")
    text = str(error)
    if match := re.search(r"GLOBAL (\S+)", text):
        # torch leaves "builtins." out of its message.
        name = match[1] if "." in match[1] else f"builtins.{match[1]}"
        if _ALLOWED.fullmatch(name) and name not in bound and len(bound) < _MOST_NAMES:
            return name
        raise refuse(
            path,
            f"loading it would run {name[:100]}, which is not on the allow-list; "
            "save a plain state dict, or safetensors",
        )
    reason = text.partition("WeightsUnpickler error:")[2].strip().partition("\n")[0][:160]
    operand = re.search(r"Unsupported operand (\d+)", reason)
    # 149 opens a frame: a later pickle protocol, not corruption.
    if operand and operand[1] != "149":
        raise damaged(path, f"{size:,} bytes ({reason})")
    raise refuse(
        path,
        f"a weights-only load cannot read it ({reason or describe_exception(error)}); "
        "save a plain state dict with torch.save's defaults, or safetensors",
    )
