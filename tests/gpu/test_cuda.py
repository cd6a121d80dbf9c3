"""What only a GPU can show. ``python3 dev.py gpu`` runs these; elsewhere they are skipped."""

import os

import pytest

from pytest_zero3 import WeightsError, assert_same_weights, verify_save
from pytest_zero3.cli import main
from pytest_zero3.patching.apply import shims_in_force
from pytest_zero3.world.devices import find_gpus
from tests.sessions import Session

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_gpus(), reason="needs a GPU")]


@pytest.fixture
def world(zero_world):
    if zero_world.device.type != "cuda":
        pytest.skip(f"needs {zero_world.size} GPUs")
    return zero_world


def test_a_world_uses_nccl_and_no_cpu_shim(world):
    import torch

    assert torch.distributed.get_backend() == "nccl"
    uuids = [None] * world.size
    own = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    torch.distributed.all_gather_object(uuids, (os.environ["GROUP_RANK"], str(own)))
    assert len(set(uuids)) == world.size
    engine = world.initialize(torch.nn.Linear(7, 5))
    assert engine.device == world.device
    world.train(engine)
    engine.save_16bit_model(str(world.tmp_path))
    world.barrier()
    assert_same_weights(world.tmp_path, engine)
    assert shims_in_force().keys() <= {"no-empty-parameter-group", "probe-without-nvcc"}


def test_tf32_is_off(world):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    a = torch.randn(256, 256, device=world.device)
    torch.testing.assert_close((a @ a).double(), a.double() @ a.double(), rtol=1e-4, atol=1e-4)


def test_the_guard_and_rescue_work_from_gpu_memory(world, tmp_path, capsys):
    import torch

    engine = world.initialize(torch.nn.Linear(7, 5), bf16={"enabled": True})
    world.train(engine)
    engine.save_checkpoint(str(world.tmp_path))
    assert verify_save(engine, world.tmp_path, strict=True)
    assert main(["rescue", str(world.tmp_path), "--output", str(tmp_path / "out")]) == 0
    assert_same_weights(tmp_path / "out", engine)
    world.train(engine)
    with pytest.raises(WeightsError, match="values"):
        verify_save(engine, world.tmp_path)


ONE_SIDED = """
import pytest, torch

def test_save_on_rank_0(zero_world):
    engine = zero_world.initialize(torch.nn.Linear(7, 5))
    if zero_world.rank == 0:
        engine.save_16bit_model(str(zero_world.tmp_path))
    zero_world.barrier()

def test_unmatched_at_the_end(zero_world):
    zero_world.barrier()
    if zero_world.rank == 0:
        torch.distributed.all_reduce(torch.ones(1, device=zero_world.device))
"""
LORA_TWICE = """
import pytest

@pytest.mark.zero_requires("peft", "bitsandbytes")
@pytest.mark.parametrize("time", [1, 2])
def test_lora(zero_world, tiny_model, time):
    import peft

    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig())
    zero_world.train(zero_world.initialize(model))
"""


@pytest.mark.skipif(len(find_gpus()) < 2, reason="needs two GPUs")
def test_one_sided_collectives_are_named(tmp_path):
    options = "--zero-stage=3", "--zero-device=cuda", "--zero-timeout=60"
    session = Session(tmp_path, *options, files={"test_it.py": ONE_SIDED}).wait()
    for name in ("test_save_on_rank_0", "test_unmatched_at_the_end"):
        assert "deadlock:" in session.failure(name)


@pytest.mark.zero_requires("peft", "bitsandbytes")
def test_hosts_stay_forkable_after_a_lora_test(tmp_path):
    options = "--zero-stage=3", "--zero-device=cuda", "--zero-world-size=1", "--zero-launch=warm"
    session = Session(tmp_path, *options, files={"test_it.py": LORA_TWICE}).wait()
    assert list(session.outcomes().values()) == ["passed", "passed"]
