"""Checkpoints and live models of a real world whose optimizer and parameters are on NVMe."""

import subprocess
import sys

import pytest

from pytest_zero3 import WeightsError, assert_same_weights, snapshot, verify_save
from pytest_zero3.suite.offloaded import saved_run
from tests.weights.helpers import only

pytestmark = pytest.mark.zero(stage=3)


def masters_of(folder, rank):
    [file] = folder.glob(f"*/offloaded_tensors/rank0{rank}/[0-9]*")
    return file


def test_the_weights_are_rescued_from_the_swap_files(zero_world):
    engine, folder = saved_run(zero_world)
    truth, out = snapshot(engine.module), zero_world.tmp_path / "rescued"
    # Those two share no code with DeepSpeed's gather.
    gathered = engine._zero3_consolidated_16bit_state_dict()
    if zero_world.rank == 0:
        assert_same_weights(gathered, truth)
        words = "-m", "pytest_zero3", "rescue", folder, "--output", out
        subprocess.run([sys.executable, *words], check=True)
        assert_same_weights(out, truth)


def test_a_swap_file_that_is_changed_short_or_missing(zero_world):
    engine, folder = saved_run(zero_world)
    verify_save(engine, folder)
    zero_world.barrier()
    file = masters_of(folder, 1)
    if zero_world.rank == 0:
        file.write_bytes(masters_of(folder, 0).read_bytes())
    zero_world.barrier()
    with pytest.raises(WeightsError, match=r"0\.weight"):
        verify_save(engine, folder)
    if zero_world.rank == 0:
        file.write_bytes(file.read_bytes()[:4096])
        assert (only(folder).code, only(folder).path) == ("damaged-file", str(file))
        file.unlink()
        assert (only(folder).code, only(folder).path) == ("missing-file", str(file))
