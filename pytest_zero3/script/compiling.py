"""A script that ends while DeepSpeed builds an op has shown nothing about ZeRO."""

from __future__ import annotations

import re

from pytest_zero3.world.records import JobResult

_BUILDS = re.compile(r"/op_builder/builder\.py$|/torch/utils/(cpp_extension|file_baton)\.py$")
_NO_COMPILER = (
    "DeepSpeed could not compile an op that the config asks for. Install ninja and the CUDA "
    "toolkit of torch's own version, with CUDA_HOME set to it, or add --zero-device=cpu."
)
_STILL_BUILDING = (
    "DeepSpeed was compiling an op, or waiting for another build of it. Remove the file named "
    "`lock` in that op's folder below TORCH_EXTENSIONS_DIR (by default ~/.cache/torch_extensions), "
    "on which every later build would wait, and run again with a larger --zero-timeout."
)


def build_trouble(result: JobResult) -> str | None:
    """What to do, if a rank on a GPU raised or ran out of time while it built an op."""
    if result.device != "cuda":
        return None
    is_timeout = result.fault is not None and result.fault.type == "Timeout"
    for record in result.ranks:
        last = record.raised or (record.beat if is_timeout else None)
        if last and any(_BUILDS.search(frame[0]) for frame in last["stack"]):
            return _NO_COMPILER if record.raised else _STILL_BUILDING
    return None
