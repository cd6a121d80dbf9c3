"""Training with plain torch in one process, done right or with deliberate changes."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection

import torch

from pytest_zero3.parity.training import MicroBatch, Training

Parameters = dict[str, torch.Tensor]


class Mistake(enum.Enum):
    """A way to train wrongly. One that reproduces ZeRO's weights explains a failure."""

    ONLY_LAST_KEPT = "keeps only the last micro-batch of each step"
    FIRST_LOST = "drops the first micro-batch of each step"
    MIDDLE_LOST = "drops the middle micro-batches of each step"
    LAST_LOST = "drops the last micro-batch of each step"
    DIVIDED_TWICE = "divides by the number of micro-batches twice"
    NOT_DIVIDED = "does not divide by the number of micro-batches"
    ONLY_LAST_DIVIDED = "divides only the last micro-batch by their number"
    SUMMED_OVER_RANKS = "sums the ranks' gradients and does not average them"
    NOT_AVERAGED = "steps each rank's partition with that rank's gradient alone"
    NOT_CLIPPED = "does not clip"
    NOT_SCHEDULED = "never steps the scheduler"
    OLD_GRADIENT = "keeps the old gradient of a parameter that a step begins without"
    EARLY_GRADIENT_LOST = "drops the gradient of a parameter that a step ends without"
    ZERO_GRADIENT = "steps an unused parameter with a gradient of zero"


def parameters_of(model: torch.nn.Module) -> Parameters:
    return {name: each.detach().cpu().double() for name, each in model.named_parameters()}


def train(
    training: Training, mistakes: Collection[Mistake] = (), jitter: int | None = None
) -> Parameters:
    """The parameters after training on every rank's batches.

    As in all mixed-precision training, the optimizer steps an fp32 copy of the model. ``jitter``
    seeds a move of each gradient by about one rounding, as another order of summation makes.
    """
    __tracebackhide__ = True
    model, master = training.model(), training.model().float()
    optimizer, scheduler = training.optimizer(master)
    pairs: list[tuple[torch.Tensor, torch.Tensor]]
    pairs = list(zip(model.parameters(), master.parameters(), strict=True))
    noise = None if jitter is None else torch.Generator().manual_seed(jitter)
    clipping = training.config["gradient_clipping"]
    owners = _owners(optimizer) if Mistake.NOT_AVERAGED in mistakes else {}
    previous: dict[torch.Tensor, torch.Tensor] = {}
    for step in range(training.steps):
        used_in: dict[torch.Tensor, set[int]] = {full: set() for _, full in pairs}
        for batch, share in _shares(training, step, mistakes).items():
            training.loss(model, batch).backward()
            for working, full in pairs:
                if working.grad is not None:
                    term = _jittered(working.grad.to_dense(), noise) * share
                    if full in owners:
                        term *= (owners[full] == batch.rank) * torch.distributed.get_world_size()
                    full.grad = term if full.grad is None else full.grad + term
                    used_in[full].add(batch.micro_step)
            model.zero_grad()
        for full, used in used_in.items():
            if Mistake.EARLY_GRADIENT_LOST in mistakes and training.accumulation - 1 not in used:
                full.grad = None
            if Mistake.OLD_GRADIENT in mistakes and 0 not in used and full in previous:
                full.grad = previous[full] + (0 if full.grad is None else full.grad)
            if Mistake.ZERO_GRADIENT in mistakes and full.grad is None and full.requires_grad:
                full.grad = torch.zeros_like(full)
            if Mistake.OLD_GRADIENT in mistakes and full.grad is not None:
                previous[full] = full.grad.clone()
        if clipping and Mistake.NOT_CLIPPED not in mistakes:
            stepped = [each for group in optimizer.param_groups for each in group["params"]]
            torch.nn.utils.clip_grad_norm_(stepped, clipping)
        optimizer.step()
        master.zero_grad()
        if scheduler and Mistake.NOT_SCHEDULED not in mistakes:
            scheduler.step()
        with torch.no_grad():
            for working, full in pairs:
                working.copy_(full)
    return parameters_of(model)


def _shares(
    training: Training, step: int, mistakes: Collection[Mistake]
) -> dict[MicroBatch, float]:
    """The micro-batches of one step, each with its weight in the step's gradient."""
    size, count = torch.distributed.get_world_size(), training.accumulation
    last = count - 1
    lost = {
        Mistake.ONLY_LAST_KEPT: range(last),
        Mistake.FIRST_LOST: range(1),
        Mistake.MIDDLE_LOST: range(1, last),
        Mistake.LAST_LOST: range(last, count),
    }
    shares: dict[MicroBatch, float] = {}
    for micro_step in range(count):
        if any(micro_step in lost.get(each, ()) for each in mistakes):
            continue
        divisor = 1 if Mistake.SUMMED_OVER_RANKS in mistakes else size
        is_spared = Mistake.ONLY_LAST_DIVIDED in mistakes and micro_step < last
        if not is_spared and Mistake.NOT_DIVIDED not in mistakes:
            divisor *= count**2 if Mistake.DIVIDED_TWICE in mistakes else count
        shares |= {MicroBatch(step, micro_step, rank): 1 / divisor for rank in range(size)}
    return shares


def _owners(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, torch.Tensor]:
    """The rank that steps each element at stages 1 and 2, which cut a group into even stretches."""
    size, owners = torch.distributed.get_world_size(), {}
    for group in optimizer.param_groups:
        trainable = [each for each in group["params"] if each.requires_grad]
        counts = [each.numel() for each in trainable]
        stretch = 2 * math.ceil(sum(counts) / (2 * size))
        ranks = (torch.arange(sum(counts)) // stretch).split(counts)
        for each, own in zip(trainable, ranks, strict=True):
            owners[each] = own.view(each.shape).to(each.device)
    return owners


def _jittered(gradient: torch.Tensor, noise: torch.Generator | None) -> torch.Tensor:
    if noise is None:
        return gradient.float()
    within_one = torch.rand(gradient.shape, generator=noise, dtype=torch.float64) * 2 - 1
    factor = 1 + within_one * torch.finfo(gradient.dtype).eps
    return (gradient * factor.to(gradient.device)).float()
