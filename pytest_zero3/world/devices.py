"""Choosing a world's device, and leasing GPUs. The controller never imports torch for it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plural

# It makes no context on any GPU, which would take memory from whoever is using it.
_LIST_GPUS = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
cards = [torch.cuda.get_device_properties(i) for i in range(count)]
try:
    from accelerate.utils import check_cuda_p2p_ib_support
    has_p2p = not count or check_cuda_p2p_ib_support()
except Exception:
    has_p2p = True
print(json.dumps({
    "cards": [[str(card.uuid), card.major * 10 + card.minor] for card in cards],
    "architectures": torch.cuda.get_arch_list(),
    "is_rocm": bool(torch.version.hip),
    "has_p2p": has_p2p,
}))
"""
_LIST_MEMORY = [
    "nvidia-smi",
    "--query-gpu=uuid,memory.used,memory.total",
    "--format=csv,noheader,nounits",
]
#: Seconds that a lease waits before it says so.
_QUIET_WAIT = 2.0


class Gpu(NamedTuple):
    #: Its name in CUDA_VISIBLE_DEVICES, which may differ from one session to the next.
    name: str
    #: The same in every session, so it names the lock.
    uuid: str
    #: Why ``auto`` does not take it, if so.
    drawback: str | None = None
    #: False where it cannot run this torch at all.
    works: bool = True
    #: False where accelerate wants NCCL's direct transports off, as on RTX 40 cards.
    has_p2p: bool = True


def name_gpus(uuids: Sequence[str], visible: str | None) -> list[Gpu]:
    """Pair the GPUs that torch sees with the entries of CUDA_VISIBLE_DEVICES."""
    names = visible.split(",") if visible is not None else map(str, range(len(uuids)))
    return [Gpu(name.strip(), uuid) for name, uuid in zip(names, uuids, strict=False)]


def describe_gpus(listing: Mapping[str, Any], memory: str, visible: str | None) -> list[Gpu]:
    """Judge each GPU by what torch says of it, and by ``memory``, which nvidia-smi printed."""
    built_for = [int(m[1]) for a in listing["architectures"] if (m := re.match(r"\w+?_(\d+)", a))]
    rows = re.findall(r"GPU-([\w-]+), (\d+), (\d+)", memory)
    busy = {uuid for uuid, used, total in rows if 2 * int(used) > int(total)}
    gpus = name_gpus([uuid for uuid, _ in listing["cards"]], visible)
    for place, (gpu, (_, capability)) in enumerate(zip(gpus, listing["cards"], strict=False)):
        if listing["is_rocm"]:
            gpu = gpu._replace(drawback="is AMD's, on which nothing has been tried")
        elif capability < min(built_for, default=0):
            gpu = gpu._replace(drawback="is too old for this build of torch", works=False)
        elif gpu.uuid in busy:
            gpu = gpu._replace(drawback="has over half its memory in use")
        gpus[place] = gpu._replace(has_p2p=listing["has_p2p"])
    return gpus


@cache
def find_gpus() -> list[Gpu]:
    spec = find_spec("torch")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or not (spec and spec.origin):
        return []
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if not (build.get("cuda") or build.get("hip")):
        return []
    listing = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True)
    if listing.returncode:
        cause = listing.stderr.strip().rpartition("\n")[2]
        raise Zero3Error(f"torch cannot list the GPUs ({cause}); pass --zero-device=cpu")
    memory = ""
    if shutil.which(_LIST_MEMORY[0]):
        memory = subprocess.run(_LIST_MEMORY, capture_output=True, text=True).stdout
    return describe_gpus(json.loads(listing.stdout.splitlines()[-1]), memory, visible)


def candidates(asked: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that a world may use, the best first."""
    chosen = [gpu for gpu in gpus if not gpu.drawback or (asked == "cuda" and gpu.works)]
    return sorted(chosen, key=lambda gpu: bool(gpu.drawback))


def passed_over(asked: str, gpus: Sequence[Gpu]) -> list[str]:
    """A sentence for each GPU that no world will use."""
    return [
        f"GPU {gpu.name} {gpu.drawback}" + ("; --zero-device=cuda takes it" if gpu.works else "")
        for gpu in gpus
        if gpu not in candidates(asked, gpus)
    ]


def variables_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    """What accelerate's launcher would set for these GPUs, and without which it raises."""
    names = () if all(gpu.has_p2p for gpu in gpus) else ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")
    return {name: os.environ.get(name, "1") for name in names}


def choose_device(asked: str, ranks: int, gpus: Sequence[Gpu]) -> str:
    """The device of a world with ``ranks`` ranks on this node."""
    reasons, gpus = passed_over(asked, gpus), candidates(asked, gpus)
    if asked == "cuda" and len(gpus) < ranks:
        why = "".join(f" ({each})" for each in reasons)
        fix = "a smaller --zero-world-size, or " if gpus else ""
        raise Zero3Error(
            f"--zero-device=cuda needs a GPU for each of {ranks} ranks, and torch sees "
            f"{len(gpus) or 'no GPU'}{why}; use {fix}--zero-device=cpu"
        )
    return "cuda" if asked != "cpu" and len(gpus) >= ranks else "cpu"


@contextlib.contextmanager
def lease(
    gpus: Sequence[Gpu], count: int, folder: Path | None = None, say: Callable[[str], None] = print
) -> Iterator[list[Gpu]]:
    """Wait for ``count`` GPUs that no other worker or session of this user holds.

    Whoever cannot have them all keeps none, so two waiters cannot block each other. The system
    frees the locks of a process that dies.
    """
    folder = folder or Path(tempfile.gettempdir(), f"pytest-zero3-gpus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    quiet_until = time.monotonic() + _QUIET_WAIT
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
        if time.monotonic() > quiet_until:
            say(f"waiting for {plural(count, 'GPU')}, which another of your sessions holds")
            quiet_until = math.inf
        time.sleep(0.1)


@contextlib.contextmanager
def visible(
    gpus: Sequence[Gpu], count: int, say: Callable[[str], None]
) -> Iterator[dict[str, str]]:
    """Lease so many GPUs, and give the variables that show them to a rank."""
    if not count:
        yield {}
        return
    with lease(gpus, count, say=say) as held:
        yield {"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in held)}
