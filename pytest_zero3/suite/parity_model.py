"""A plain torch module with every way of using a parameter that a gradient can get lost in."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING:
    from pytest_zero3 import MicroBatch

_VOCABULARY, _WIDTH = 11, 5


class Branching(nn.Module):
    """A small language model, in sizes that need padding. ``features`` says what else it does."""

    def __init__(self, features: Collection[str]) -> None:
        super().__init__()
        self.features = features
        self.embed = nn.Embedding(_VOCABULARY, _WIDTH)
        self.first, self.optional, self.last = (nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        # Small weights round finely, which keeps the tolerance in bf16 tight.
        nn.init.normal_(self.embed.weight, std=0.3)
        if "tied" in features:
            self.head.weight = self.embed.weight
        if "frozen" in features:
            self.last.requires_grad_(False)

    def _apply_first(self, x: torch.Tensor) -> Any:
        if "recomputed" in self.features:
            return x + checkpoint(self.first, x, use_reentrant=True).tanh()
        return x + self.first(x).tanh()

    def forward(self, ids: torch.Tensor, skip: bool) -> Any:
        x = self._apply_first(self.embed(ids))
        if not skip:
            x = x + self.optional(x).tanh()
        if "reused" in self.features:
            x = self._apply_first(x)
        return self.head(x + self.last(x).tanh())


def loss(features: Collection[str], device: torch.device, model: Any, batch: MicroBatch) -> Any:
    """Every rank skips the same layer at the same time, as ZeRO requires."""
    skip = (
        ("unused" in features and batch.step == 1)
        or ("unused_early" in features and batch.micro_step == 0 and batch.step > 0)
        or ("unused_late" in features and batch.micro_step > 0)
    )
    ids, labels = torch.randint(_VOCABULARY, (2, 3)).to(device)
    return nn.functional.cross_entropy(model(ids, skip).float(), labels)
