"""What the benchmarks share: timing a command, and the cold launch that is their yardstick."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_zero3.stacks.cache import default_folder

STEP = Path(__file__).with_name("step.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def seconds(*args, cwd=None, **variables):
    """The wall time of ``python ARGS``, which must succeed."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def torchrun(*args):
    return seconds(*TORCHRUN, "--nproc-per-node=2", STEP, *args, DS_ACCELERATOR="cpu")


def cold_launch():
    """Two ranks that take one ZeRO-3 step, without pytest."""
    return torchrun("reuse", 1)


def empty_cache():
    """A temporary cache of stacks, beside the real one: uv links files within one file system."""
    default_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=default_folder())
