"""Choosing a world's device, and leasing GPUs. The controller never imports torch for it."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from pytest_zero3.errors import Zero3Error

_LIST_GPUS = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(json.dumps([str(torch.cuda.get_device_properties(i).uuid) for i in range(count)]))
"""


class Gpu(NamedTuple):
    #: Its name in CUDA_VISIBLE_DEVICES, which may differ from one session to the next.
    name: str
    #: The same in every session, so it names the lock.
    uuid: str


def name_gpus(uuids: Sequence[str], visible: str | None) -> list[Gpu]:
    """Pair the GPUs that torch sees with the entries of CUDA_VISIBLE_DEVICES."""
    names = visible.split(",") if visible is not None else map(str, range(len(uuids)))
    return [Gpu(name.strip(), uuid) for name, uuid in zip(names, uuids, strict=False)]


@cache
def find_gpus() -> list[Gpu]:
    spec = find_spec("torch")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or not (spec and spec.origin):
        return []
    if not runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"):
        return []
    listing = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True)
    if listing.returncode:
        cause = listing.stderr.strip().rpartition("\n")[2]
        raise Zero3Error(f"torch cannot list the GPUs ({cause}); pass --zero-device=cpu")
    return name_gpus(json.loads(listing.stdout.splitlines()[-1]), visible)


def choose_device(asked: str, ranks: int, gpus: Sequence[Gpu]) -> str:
    """The device of a world with ``ranks`` ranks on this node."""
    if asked == "cuda" and len(gpus) < ranks:
        fix = "a smaller --zero-world-size, or " if gpus else ""
        raise Zero3Error(
            f"--zero-device=cuda needs a GPU for each of {ranks} ranks, and torch sees "
            f"{len(gpus) or 'no GPU'}; use {fix}--zero-device=cpu"
        )
    return "cuda" if asked != "cpu" and len(gpus) >= ranks else "cpu"


@contextlib.contextmanager
def lease(gpus: Sequence[Gpu], count: int, folder: Path | None = None) -> Iterator[list[Gpu]]:
    """Wait for ``count`` GPUs that no other worker or session of this user holds.

    Whoever cannot have them all keeps none, so two waiters cannot block each other. The system
    frees the locks of a process that dies.
    """
    folder = folder or Path(tempfile.gettempdir(), f"pytest-zero3-gpus-{getpass.getuser()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    while True:
        with contextlib.ExitStack() as locks:
            held: list[Gpu] = []
            with FileLock(folder / "choosing.lock"):
                for gpu in gpus:
                    if len(held) < count:
                        with contextlib.suppress(Timeout):
                            locks.enter_context(FileLock(folder / f"{gpu.uuid}.lock", timeout=0))
                            held.append(gpu)
                if len(held) < count:
                    locks.close()
            if len(held) == count:
                yield held
                return
        time.sleep(0.1)


@contextlib.contextmanager
def visible(count: int) -> Iterator[dict[str, str]]:
    """Lease so many GPUs, and give the variables that show them to a rank."""
    if not count:
        yield {}
        return
    with lease(find_gpus(), count) as gpus:
        yield {"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in gpus)}
