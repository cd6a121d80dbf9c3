"""The parity check from end to end: its input, both runs, and one verdict for all ranks."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pytest_zero3.errors import Zero3Error
from pytest_zero3.frameworks import engines
from pytest_zero3.parity.loops import LOOPS, Loop
from pytest_zero3.parity.reference import Parameters
from pytest_zero3.parity.training import Loss, MakeOptimizer, MakeScheduler, Training
from pytest_zero3.parity.verdict import Parity, ParityError, Yardstick
from pytest_zero3.weights import partitions

#: Config keys that change training in a way that the reference does not follow, and what to do.
_NOT_FOLLOWED = {
    "optimizer": "pass optimizer=lambda model: ...",
    "scheduler": "pass scheduler=lambda optimizer: ...",
    "fp16": "use bf16 or fp32",
    "amp": "use bf16 or fp32",
    "torch_autocast": "use bf16 or fp32",
    "communication_data_type": "leave it out",
}


def assert_parity(
    model: nn.Module,
    config: dict[str, Any],
    device: torch.device,
    *,
    through: str | Loop,
    steps: int,
    loss: Loss | None,
    optimizer: MakeOptimizer,
    scheduler: MakeScheduler | None,
) -> Parity:
    """See `ZeroWorld.assert_parity`."""
    __tracebackhide__ = True
    _check_model(model)
    _check_functions(loss=loss, optimizer=optimizer, scheduler=scheduler)
    # DeepSpeed's own default for the clipping depends on its version.
    config = {"gradient_clipping": 0.0, "gradient_accumulation_steps": 1, **config}
    _check_settings(config, steps)
    loop = LOOPS.get(through) if isinstance(through, str) else through
    if not callable(loop):
        raise Zero3Error(f"through must be one of {', '.join(LOOPS)} or a loop, not {through!r}")
    training = Training(config, steps, device, _of_rank_0(model), loss, optimizer, scheduler)

    # The reference goes first, so that what also fails without ZeRO is not blamed on it.
    yardstick = Yardstick(training)
    tolerance = yardstick.tolerance()
    found = _trained_parameters(loop(training), training)

    # Below stage 3 each rank has its own copy of the weights, and one alone may be wrong.
    errors: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(errors, yardstick.error(found))
    rank = errors.index(max(errors))
    shared: list[Any] = [yardstick.reconsider(Parity(errors[rank], tolerance))]
    dist.broadcast_object_list(shared, rank)
    parity: Parity = shared[0]
    if parity.error <= parity.tolerance:
        return parity
    message = [yardstick.describe(found, parity) if rank == dist.get_rank() else ""]
    dist.broadcast_object_list(message, rank)
    if len(set(errors)) > 1:
        message.append(f"the ranks hold different weights; these are rank {rank}'s")
    raise ParityError("\n".join(message))


def _check_model(model: object) -> None:
    __tracebackhide__ = True
    if not isinstance(model, nn.Module) or engines.engine_of(model):
        raise Zero3Error(f"assert_parity needs a plain torch module, not a {type(model).__name__}")
    if any(partitions.is_partitioned(each) or each.is_meta for each in model.parameters()):
        raise Zero3Error(
            "assert_parity needs a model with whole weights; build it before any engine, "
            "Accelerator or TrainingArguments, and outside zero.Init"
        )
    if not any(each.requires_grad for each in model.parameters()):
        raise Zero3Error("the model has no trainable parameter; check requires_grad")


def _check_functions(**functions: object) -> None:
    __tracebackhide__ = True
    takes = {"loss": "model, batch", "optimizer": "model", "scheduler": "optimizer"}
    for name, given in functions.items():
        if given is not None and (not callable(given) or isinstance(given, nn.Module)):
            raise Zero3Error(
                f"{name} must be a function, since each run has its own copy of the model, not a "
                f"{type(given).__name__}; pass {name}=lambda {takes[name]}: ..."
            )


def _check_settings(config: dict[str, Any], steps: object) -> None:
    __tracebackhide__ = True
    counts = {"steps": steps, "gradient_accumulation_steps": config["gradient_accumulation_steps"]}
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise Zero3Error(f"{name} must be a whole number of at least 1, not {count!r}")
    clipping = config["gradient_clipping"]
    if not isinstance(clipping, int | float) or clipping < 0:
        raise Zero3Error(f"gradient_clipping must be a number of at least 0, not {clipping!r}")
    for key, fix in _NOT_FOLLOWED.items():
        value = config.get(key)
        if value.get("enabled", True) if isinstance(value, dict) else value:
            raise Zero3Error(f"plain torch cannot follow the config's {key!r}; {fix}")


def _of_rank_0(model: nn.Module) -> nn.Module:
    """A copy with rank 0's weights, which are the ones that an engine starts from."""
    model = copy.deepcopy(model)
    tensors = [*model.parameters(), *model.buffers()]
    values = [each.detach().cpu() for each in tensors]
    dist.broadcast_object_list(values, 0)
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data, tensor.grad = value, None
    return model


def _trained_parameters(trained: object, training: Training) -> Parameters:
    __tracebackhide__ = True
    engine = engines.engine_of(trained)
    if engine is None:
        raise Zero3Error(
            f"the loop gave a {type(trained).__name__}; it must return the DeepSpeed engine"
        )
    stage = training.config["zero_optimization"]["stage"]
    if problem := engines.mismatch(engines.inspect(engine), stage, dist.get_world_size()):
        raise AssertionError(problem)
    found = {
        name: partitions.gather(name, each) if partitions.is_partitioned(each) else each.detach()
        for name, each in engine.module.named_parameters()
    }
    shapes = {name: each.shape for name, each in training.model().named_parameters()}
    if {name: each.shape for name, each in found.items()} != shapes:
        raise Zero3Error("the engine holds another model; the loop must train training.model()")
    return {name: each.cpu().double() for name, each in found.items()}
