"""Plain torch modules with every kind of state that a saver can lose."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

VOCABULARY = 11


class Mixed(nn.Module):
    """Tied and frozen weights and several buffers, in sizes that need padding."""

    scale: torch.Tensor
    order: torch.Tensor
    mask: torch.Tensor

    def __init__(self, tied: bool = True, buffers: str = "mixed", recompute: bool = False) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 5)
        self.block = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.head = nn.Linear(5, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        # zero.Init moves parameters to the GPU, and leaves these functions' results behind.
        device, is_saved = self.embed.weight.device, buffers == "mixed"
        self.register_buffer("scale", torch.rand(5, device=device) + 0.5)
        self.register_buffer("order", torch.randperm(5, device=device), persistent=is_saved)
        self.register_buffer("mask", torch.rand(5, device=device) > 0.3, persistent=is_saved)
        if buffers != "mixed":  # not saved, so they must not depend on the seed
            self.order.copy_(torch.arange(5))
            self.mask.fill_(True)
        self.recompute = recompute

    def forward(self, input_ids: torch.Tensor) -> Any:
        x = self.embed(input_ids)
        if self.recompute and torch.is_grad_enabled():
            import deepspeed

            x = deepspeed.checkpointing.checkpoint(self.block, x)
        else:
            x = self.block(x)
        return self.head(self.frozen(x)[..., self.order] * self.scale.to(x.dtype) * self.mask)


class Reading(nn.Module):
    """It looks at a small weight before calling its owner, as peft's LoRA does for the dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5))
        self.adapter, self.after = nn.Linear(5, 5, bias=False), nn.Linear(5, 5)

    def forward(self, x: torch.Tensor) -> Any:
        x = self.before(x.to(self.adapter.weight.dtype))
        return self.after(self.adapter(x))


def linear() -> nn.Module:
    return nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3))


def repeated() -> nn.Module:
    """One layer under two names in the same parent."""
    layer = nn.Linear(5, 5)
    return nn.Sequential(nn.Embedding(VOCABULARY, 5), layer, nn.Tanh(), layer)


def wrapped() -> nn.Module:
    """With torch's activation-checkpoint wrapper, which hides its own name from the keys."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Mixed()
    model.block[2] = checkpoint_wrapper(model.block[2])
    return model


def lit(lazy: bool = False, **options: Any) -> nn.Module:
    """``Mixed`` in a LightningModule. A ``lazy`` one builds it in ``configure_model``."""
    from lightning.pytorch import LightningModule

    seed = torch.initial_seed()

    class Lit(LightningModule):  # type: ignore[misc]
        def configure_model(self) -> None:
            if not hasattr(self, "net"):
                torch.manual_seed(seed)
                self.net = Mixed(**options)

        def forward(self, input_ids: torch.Tensor) -> Any:
            return self.net(input_ids)

        def training_step(self, _: Any) -> Any:
            # Lightning does not resume a data loader in mid-epoch, so the step picks the batch.
            ids = (torch.arange(6) * (self.global_step + 1) + self.global_rank) % VOCABULARY
            return self(ids.to(self.device)).float().square().mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)

    model = Lit()
    if not lazy:
        model.configure_model()
    return model


class AroundLeaf(nn.Module):
    """Calls ``leaf`` by position or by keyword, or on the data, which needs no gradient."""

    def __init__(self, call: str) -> None:
        super().__init__()
        self.call = call
        self.wide, self.narrow = nn.Linear(5, 9), nn.Linear(9, 5)
        self.leaf = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))

    def forward(self, x: torch.Tensor) -> Any:
        if self.call == "on_data":
            return self.narrow(self.wide(self.leaf(x)))
        x = self.narrow(self.wide(x))
        return self.leaf(input=x) if self.call == "by_keyword" else self.leaf(x)
