"""The parity invariant: training under ZeRO gives plain torch's weights, within rounding.

A scenario is a loop and a set of features. A feature changes the config, the optimizer or the
model, and any of them can be combined.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_zero3 import Parity, Training, ZeroWorld

_CPU = {"device": "cpu"}

#: The features that are overrides for ``zero_world.config``.
CONFIGS: dict[str, dict[str, Any]] = {
    "accumulation": {"gradient_accumulation_steps": 3},
    # Below the gradient's norm at every step.
    "clipping": {"gradient_clipping": 0.3},
    "offload": {"offload_optimizer": _CPU},
    "offload_param": {"offload_optimizer": _CPU, "offload_param": _CPU},
    # Smaller than a weight matrix, and larger than a bias.
    "small_buckets": {"reduce_bucket_size": 16, "allgather_bucket_size": 16, "sub_group_size": 16},
    "overlap": {"overlap_comm": True},
    "scattered": {"contiguous_gradients": False},
    "bf16": {"bf16": {"enabled": True}},
    "fp32_sums": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
}
OF_THE_OPTIMIZER = ("groups", "momentum", "adamw", "scheduler")
#: ``unused`` skips a layer for a whole step, and the next two for part of a step.
OF_THE_MODEL = ("tied", "frozen", "reused", "recomputed", "unused", "unused_early", "unused_late")
FEATURES = (*CONFIGS, *OF_THE_OPTIMIZER, *OF_THE_MODEL)
#: Several features under one name. Clipping hides a wrong scale, so accumulation is apart.
MIXED = ("clipping", "groups", "momentum", "scheduler", "tied", "frozen", "reused")
#: The marker of each loop's library.
LOOPS = {
    "engine": "deepspeed",
    "boundaries": "deepspeed",
    "accelerate": "accelerate",
    "trainer": "transformers",
    "trainer_tokens": "transformers",
    "fabric": "lightning",
    "fabric_engine": "lightning",
}


def row(loop: str, *features: str, stage: int | None = None) -> Any:
    """A scenario, with an id such as ``engine-accumulation+offload``."""
    marks = [getattr(pytest.mark, LOOPS[loop]), *([pytest.mark.zero(stage=stage)] if stage else [])]
    spelt_out = {each for name in features for each in (MIXED if name == "mixed" else [name])}
    name = f"{loop}-{'+'.join(features) or 'plain'}"
    return pytest.param(loop, sorted(spelt_out), id=name, marks=marks)


def _optimizer(features: Collection[str], model: Any) -> Any:
    import torch

    trainable = [each for each in model.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [{"params": trainable}]
    if "groups" in features:
        groups = [{"params": trainable[::2]}, {"params": trainable[1::2], "lr": 0.1}]
    if "adamw" in features:
        return torch.optim.AdamW(groups, lr=0.03)
    with_state = {"momentum": 0.9, "weight_decay": 0.01} if "momentum" in features else {}
    return torch.optim.SGD(groups, lr=0.3, **with_state)  # type: ignore[arg-type]


def _scheduler(optimizer: Any) -> Any:
    import torch

    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def _own_boundaries(world: ZeroWorld, training: Training) -> Any:
    """Accumulate without the config's help, by telling the engine where each step ends."""
    model = training.model()
    optimizer, scheduler = training.optimizer(model)
    config = training.config | {"gradient_accumulation_steps": 1}
    engine = world.initialize(model, optimizer, **config)
    for batch in training.micro_batches():
        is_last = batch.micro_step == training.accumulation - 1
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(training.loss(engine, batch) / training.accumulation)
        if is_last:
            engine.step()
            if scheduler:
                scheduler.step()
    return engine


def _fabric_engine(world: ZeroWorld, training: Training) -> Any:
    """Fabric, with the accumulation in the config and the engine's step for the optimizer's."""
    fabric, model = world.fabric(training.config), training.model()
    optimizer, scheduler = training.optimizer(model)
    wrapped, _ = fabric.setup(model, optimizer)
    for batch in training.micro_batches():
        fabric.backward(training.loss(wrapped, batch))
        fabric.strategy.model.step()
        if scheduler and batch.micro_step == training.accumulation - 1:
            scheduler.step()
    return wrapped


_OWN_LOOPS = {"boundaries": _own_boundaries, "fabric_engine": _fabric_engine}


def check_parity(
    world: ZeroWorld, loop: str, features: Collection[str], model: Any = None, **overrides: Any
) -> Parity:
    """Train ``model`` on random data, or by default a model with these features."""
    import torch

    from pytest_zero3.suite import parity_model

    assert set(features) <= set(FEATURES), f"unknown features in {features}"
    loss = None
    if model is None:
        torch.manual_seed(0)
        model = parity_model.Branching(features)
        loss = partial(parity_model.loss, features, world.device)
    for name in features:
        overrides |= CONFIGS.get(name, {})
    return world.assert_parity(
        model,
        loss,
        through=partial(_OWN_LOOPS[loop], world) if loop in _OWN_LOOPS else loop,
        optimizer=partial(_optimizer, features),
        scheduler=_scheduler if "scheduler" in features else None,
        **overrides,
    )
