"""Training under ZeRO against plain torch, through each framework's loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_zero3.suite.parity import MIXED, check_parity, row

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

pytestmark = [pytest.mark.parity, pytest.mark.zero(stage=[2, 3])]

FRAMEWORKS = ("accelerate", "trainer", "fabric")
AT_EVERY_STAGE = [
    row("engine", "accumulation"),
    row("engine", "accumulation", "offload"),
    row("engine", "accumulation", "mixed"),
    row("engine", "unused"),
    row("engine", "unused", "offload"),
    row("engine", "unused", "momentum"),
    *(row(loop, "accumulation") for loop in FRAMEWORKS),
    *(row(loop, "mixed", "offload") for loop in FRAMEWORKS),
]


@pytest.mark.parametrize(
    ("loop", "features"),
    [
        *(row("engine", alone) for alone in MIXED if alone != "momentum"),
        row("engine", "offload"),
        row("engine", "scattered", stage=2),
        row("engine", "offload_param", stage=3),
        *AT_EVERY_STAGE,
        row("trainer_tokens", "accumulation"),
        row("engine", "accumulation", "bf16"),
        row("engine", "adamw", "recomputed"),
        row("engine", "reused", "recomputed"),
        row("engine", "reused", "recomputed", "small_buckets", stage=3),
        row("engine", "accumulation", "unused_early"),
        row("engine", "accumulation", "unused_early", "offload", stage=2),
        row("engine", "accumulation", "unused_late", "offload"),
        row("engine", "accumulation", "mixed", "offload", "small_buckets", "overlap"),
        row("boundaries", "accumulation", "offload", stage=2),
        row("fabric", "accumulation", "offload", stage=2),
        row("fabric_engine", "accumulation", stage=2),
    ],
)
def test_parity(zero_world: ZeroWorld, loop: str, features: list[str]) -> None:
    check_parity(zero_world, loop, features)


# A test of its own, because the default stages leave stage 1 out where there is a choice.
@pytest.mark.zero(stage=1)
@pytest.mark.parametrize(
    ("loop", "features"),
    [*AT_EVERY_STAGE, row("engine", "fp32_sums"), row("engine", "fp32_sums", "offload")],
)
def test_parity_at_stage_1(zero_world: ZeroWorld, loop: str, features: list[str]) -> None:
    check_parity(zero_world, loop, features)
