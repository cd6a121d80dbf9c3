import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

# bitsandbytes asks the Hub for a kernel when it is imported.
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@dataclass
class Made:
    """What ``make_checkpoints.py`` left behind."""

    folder: Path

    def __truediv__(self, name):
        return self.folder / name

    def kept(self, name, rank=0):
        return pickle.loads((self.folder / f"{name}.rank{rank}.pickle").read_bytes())

    def copy(self, name, to):
        return Path(shutil.copytree(self.folder / name, to / Path(name).name))


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    world = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*torchrun, *world, "-m", "tests.weights.make_checkpoints", folder],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return Made(folder)
