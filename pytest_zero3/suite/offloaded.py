"""An engine that is large enough for DeepSpeed to swap its tensors to NVMe."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3.suite.scenario import BF16

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

#: Only a partition of at least 1 MiB is swapped, so a matrix grows with the world.
WIDTH, ROWS_PER_RANK = 512, 1024


def loss(engine: Any) -> Any:
    import torch

    return engine(torch.randn(2, WIDTH).to(engine.device, torch.bfloat16)).square().sum()


def build(
    world: ZeroWorld, folder: str, device: str = "nvme", seed: int = 0, kind: str = "SGD"
) -> Any:
    import deepspeed
    import torch

    if (
        world.device.type == "cuda"
        and not deepspeed.ops.op_builder.AsyncIOBuilder().is_compatible()
    ):
        pytest.skip("on a GPU, NVMe offload needs libaio")
    deepspeed.zero.Init.param_id = 0  # As in a new process. Swap files are named after these ids.
    torch.manual_seed(seed)
    place = {"device": device, "nvme_path": str(world.tmp_path / folder)}
    parameters = {**place, "max_in_cpu": 0, "buffer_size": 2 * WIDTH * ROWS_PER_RANK}
    offload: dict[str, Any] = {"offload_optimizer": place, "offload_param": parameters, **BF16}
    rows = ROWS_PER_RANK * world.size
    with deepspeed.zero.Init(config_dict_or_path=world.config(**offload)):
        model = torch.nn.Sequential(torch.nn.Linear(WIDTH, rows), torch.nn.Linear(rows, WIDTH))
    settings = {"momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.001, **settings)
    return world.initialize(model, optimizer, **offload)


def saved_run(world: ZeroWorld, device: str = "nvme") -> tuple[Any, Path]:
    world.train(engine := build(world, "swap", device), loss=loss)
    assert any(world.tmp_path.glob("swap/**/*_param.tensor.swp")) == (device == "nvme")
    engine.save_checkpoint(str(folder := world.tmp_path / "checkpoint"))
    world.barrier()
    return engine, folder
