"""How long a stack takes to be ready, against a cold torchrun launch. Exits 1 on a missed target.

    python benchmarks/stack_build.py [STACK]

The first build, which is not timed, fills uv's download cache.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_zero3.stacks.cache import default_folder

ONE_STEP = """
import deepspeed, torch
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Linear(5, 3)
engine = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}},
)[0]
engine.backward(engine(torch.ones(1, 5)).sum())
engine.step()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def seconds(*args: object, **variables: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main(stack: str, folder: Path) -> int:
    def build(cache: int) -> float:
        args = ["-m", "pytest_zero3", "matrix", "--stack", stack, "--build-only"]
        return seconds(*args, ZERO3_CACHE_DIR=str(folder / str(cache)))

    (script := folder / "step.py").write_text(ONE_STEP)
    build(0)
    builds, launches = [], []
    for cache in (1, 2, 3):
        builds.append(build(cache))
        launches.append(seconds(*TORCHRUN, "--nproc-per-node=2", script, DS_ACCELERATOR="cpu"))
    fresh, launch = statistics.median(builds), statistics.median(launches)
    cached = statistics.median(build(0) for _ in range(5))
    print(f"cold torchrun launch of one ZeRO-3 step: {launch:.1f} s")
    print(f"building {stack}: {fresh:.1f} s, {fresh / launch:.2f} launches (target: under 2)")
    print(f"cached {stack}: {cached:.2f} s (target: under 1 s)")
    return 0 if fresh < 2 * launch and cached < 1 else 1


if __name__ == "__main__":
    # Beside the real cache, since uv links files only within one file system.
    default_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=default_folder()) as name:
        sys.exit(main(sys.argv[1] if sys.argv[1:] else "2025-03", Path(name)))
