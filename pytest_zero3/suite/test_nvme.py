"""Stage 3 with its optimizer and parameters offloaded to NVMe."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_zero3 import assert_same_weights, snapshot
from pytest_zero3.suite.offloaded import build, loss, saved_run
from pytest_zero3.suite.scenario import needs

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

pytestmark = [pytest.mark.deepspeed, pytest.mark.zero(stage=3), needs("deepspeed>=0.15")]


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_nvme_16bit_save(zero_world: ZeroWorld, kind: str) -> None:
    zero_world.train(engine := build(zero_world, "swap", kind=kind), loss=loss)
    truth = zero_world.full_state_dict(engine)
    folder = zero_world.tmp_path / "model"
    assert engine.save_16bit_model(str(folder))
    zero_world.barrier()
    assert_same_weights(folder, truth)


def test_nvme_checkpoint(zero_world: ZeroWorld) -> None:
    engine, folder = saved_run(zero_world)
    assert_same_weights(folder, zero_world.full_state_dict(engine))


def test_nvme_tag_is_saved_again(zero_world: ZeroWorld) -> None:
    """Trainer does that in each checkpoint, unless it may gather the weights."""
    engine, folder = saved_run(zero_world)
    engine.save_checkpoint(str(folder))
    assert_same_weights(folder, zero_world.full_state_dict(engine))


@needs("huggingface_hub")
def test_nvme_export(zero_world: ZeroWorld) -> None:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as export

    engine, folder = saved_run(zero_world)
    assert_same_weights(export(str(folder)), zero_world.full_state_dict(engine))


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_offloaded_resume(zero_world: ZeroWorld, device: str) -> None:
    """The third step depends on the optimizer's momentum."""
    engine, folder = saved_run(zero_world, device)
    saved = snapshot(engine.module)
    zero_world.train(engine, steps=1, loss=loss)
    unbroken = snapshot(engine.module)
    (resumed := build(zero_world, "other-swap", device, seed=1)).load_checkpoint(str(folder))
    assert_same_weights(snapshot(resumed.module), saved)
    zero_world.train(resumed, steps=1, loss=loss)
    found = snapshot(resumed.module)
    assert all(found[key].equal(unbroken[key]) for key in unbroken), (
        "the weights came back, and the optimizer's state was not restored"
    )
