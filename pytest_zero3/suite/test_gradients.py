"""Gradients that take another way to the optimizer: set by hand, of a leaf module, of an expert."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3.suite.scenario import OFFLOAD_OPTIMIZER, STAGE_3

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

pytestmark = pytest.mark.deepspeed


def _utility(name: str) -> Any:
    import deepspeed.utils

    if not hasattr(deepspeed.utils, name):
        pytest.skip(f"this deepspeed has no {name}")
    return getattr(deepspeed.utils, name)


def _after_backward(world: ZeroWorld, **config: Any) -> Any:
    """An engine of several layers, whose sizes the ranks divide. A step subtracts the gradient."""
    import torch

    width = 2 * world.size
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3)))
    engine = world.initialize(model, torch.optim.SGD(model.parameters(), lr=1), **config)
    engine.backward(engine(torch.ones(2, width, device=world.device)).square().sum())
    return engine


@pytest.mark.parametrize(
    ("extent", "config"),
    [
        pytest.param("full", {}, id="full"),
        pytest.param("full", OFFLOAD_OPTIMIZER, id="full+offload"),
        pytest.param("local", OFFLOAD_OPTIMIZER, id="local+offload", marks=STAGE_3),
    ],
)
def test_set_gradients_are_clipped_by_their_own_norm(
    zero_world: ZeroWorld, extent: str, config: dict[str, Any]
) -> None:
    import torch

    read, write = _utility(f"safe_get_{extent}_grad"), _utility(f"safe_set_{extent}_grad")
    engine = _after_backward(zero_world, gradient_clipping=0.5, **config)
    for each in engine.module.parameters():
        write(each, torch.full_like(read(each), 10))
    before = zero_world.full_state_dict(engine)
    engine.step()
    after = zero_world.full_state_dict(engine)
    moved = float(torch.cat([(after[name] - before[name]).flatten() for name in after]).norm())
    assert moved == pytest.approx(0.5, rel=1e-3), f"a step of {moved:.3g} with clipping at 0.5"


@STAGE_3
@pytest.mark.parametrize("pads", [False, True], ids=["whole", "padded"])
def test_a_gradient_can_be_set(zero_world: ZeroWorld, pads: bool) -> None:
    import torch

    read, write = _utility("safe_get_full_grad"), _utility("safe_set_full_grad")
    engine = zero_world.initialize(model := torch.nn.Linear(7, 2 * zero_world.size + 1))
    engine.backward(engine(torch.ones(2, 7, device=zero_world.device)).sum())
    wanted = torch.arange(2.0 * zero_world.size + 1, device=zero_world.device)
    write(model.bias, torch.nn.functional.pad(wanted, (0, zero_world.size - 1)) if pads else wanted)
    torch.testing.assert_close(read(model.bias), wanted)


@STAGE_3
@pytest.mark.parametrize("rest", [0, 1], ids=["even", "uneven"])
def test_a_master_weight_can_be_set(zero_world: ZeroWorld, rest: int) -> None:
    import torch

    read, write = _utility("safe_get_full_fp32_param"), _utility("safe_set_full_fp32_param")
    zero_world.initialize(model := torch.nn.Linear(7, size := 2 * zero_world.size + rest))
    write(model.bias, wanted := torch.arange(float(size), device=zero_world.device))
    torch.testing.assert_close(read(model.bias), wanted)


@pytest.mark.zero(stage=[1, 2])
@pytest.mark.parametrize("robin", [False, True], ids=["plain", "round_robin"])
def test_a_gradient_can_be_read(zero_world: ZeroWorld, robin: bool) -> None:
    import torch

    read = _utility("safe_get_full_grad")
    engine = _after_backward(zero_world, round_robin_gradients=robin, gradient_clipping=0)
    found = {name: read(each).cpu() for name, each in engine.module.named_parameters()}
    before = zero_world.full_state_dict(engine)
    engine.step()
    after = zero_world.full_state_dict(engine)
    applied = {name: (before[name] - after[name]).cpu() for name in found}
    torch.testing.assert_close(found, applied, msg="the step applied another gradient")


@STAGE_3
@pytest.mark.parametrize("call", ["by_position", "by_keyword", "on_data"])
def test_a_leaf_module_trains(zero_world: ZeroWorld, call: str) -> None:
    from pytest_zero3.suite.modules import AroundLeaf

    model = AroundLeaf(call)
    _utility("set_z3_leaf_modules")(model, [type(model.leaf)])
    zero_world.assert_parity(model)


@pytest.mark.zero(stage=[1, 2])
def test_an_expert_gets_the_mean_gradient(zero_world: ZeroWorld) -> None:
    """Each rank has one expert. Its backward sums over the losses of all ranks."""
    import torch
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    expert = torch.nn.Linear(5, 5)
    model = MoE(5, expert, num_experts=zero_world.size, ep_size=zero_world.size, use_rts=False)
    optimizer = torch.optim.SGD(split({"params": [*model.parameters()], "name": "all"}), lr=1)
    engine = zero_world.initialize(model, optimizer, gradient_clipping=0)
    bias, computed = model.deepspeed_moe.experts.deepspeed_experts[0].bias, []
    bias.register_hook(lambda gradient: computed.append(gradient.clone()))
    before = bias.detach().clone()
    engine.backward(engine(torch.randn(1, 64, 5, device=zero_world.device))[0].sum())
    engine.step()
    times = float((before - bias.detach()).norm() / (computed[0] / zero_world.size).norm())
    assert times == pytest.approx(1, rel=1e-3), f"the expert moved {times:.3g} times as far"
