"""Zeros where weights should be, told from the zeros that models have by design.

Biases and fresh adapters start as zeros. Pruning leaves scattered zeros, or whole rows or columns,
and a padded vocabulary has rows of them. A lost partition or a hole in a file looks different:

- it starts or ends inside a row of a matrix that has hardly any other zeros;
- or it is the same share of most matrices;
- or it covers matrices that no initialisation leaves at zero.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.peft_names import STARTS_CONSTANT

if TYPE_CHECKING:
    from torch import Tensor

#: The fewest zeros in a row that are looked for, in a matrix large enough. A disk block holds 1024.
_LONG = 512
_MOST_STRETCHES = 4096
#: Output projections and gates are left out, as some models start them at zero.
_NEVER_ZERO = re.compile(
    r"(^|\.)(([qkv]|qkv|up|gate_up)_proj|c_attn|c_fc|query_key_value|query|key|value"
    r"|embed_tokens|word_embeddings|wte)\.weight$"
)


@dataclass(frozen=True)
class _Matrix:
    key: str
    size: int
    row: int
    #: The long stretches of zeros, if the values outside them are dense.
    stretches: tuple[tuple[int, int], ...]

    @property
    def is_zero(self) -> bool:
        return self.stretches == ((0, self.size),)

    @property
    def is_torn(self) -> bool:
        """Whether a stretch has an edge inside a row. Pruned columns give one in every row."""
        margin = min(4, self.row // 4)  # A trained value may be zero by chance.
        inside = [
            stretch
            for stretch in self.stretches
            if any(margin < edge % self.row < self.row - margin for edge in stretch)
        ]
        return 0 < len(inside) <= max(1, self.size // self.row // 4)

    @property
    def shares(self) -> set[tuple[float, float]]:
        return {
            (round(start / self.size, 1), round(stop / self.size, 1))
            for start, stop in self.stretches
            if stop - start < self.size
        }


class ZeroStretches:
    """Takes a checkpoint's tensors in the order of its files, and then judges them together."""

    def __init__(self) -> None:
        self._matrices: list[_Matrix] = []

    def add(self, key: str, shape: tuple[int, ...], chunks: Iterable[Tensor]) -> None:
        if len(shape) < 2 or re.search(r"bias$|mask", key):
            return
        size = math.prod(shape)
        # A convolution is pruned by kernels, and anything else by its last axis.
        row = shape[-1] if shape[-1] >= 8 else size // shape[0]
        if size >= 64 and size > row:
            least = min(_LONG, max(16, size // 16))
            self._matrices.append(_Matrix(key, size, row, _stretches(chunks, least)))

    def findings(self) -> list[Finding]:
        matrices = self._matrices
        wrong = {each.key for each in matrices if each.is_torn and not each.is_zero}
        wrong |= {each.key for each in matrices if each.is_zero and _NEVER_ZERO.search(each.key)}
        wrong |= _same_share(matrices) | _blank_runs(matrices)
        if not wrong:
            return []
        listed = [each for each in matrices if each.key in wrong]
        start, stop = max(listed[0].stretches, key=lambda each: each[1] - each[0])
        found = f"zeros from value {start:,} to {stop:,} of {listed[0].size:,}"
        return [finding("zero-filled", keys=[each.key for each in listed], found=found)]


def _stretches(chunks: Iterable[Tensor], least: int) -> tuple[tuple[int, int], ...]:
    import torch

    found: list[list[int]] = []
    offset = zeros = 0
    for chunk in chunks:
        count = len(chunk) - int(chunk.count_nonzero())
        if count and len(found) <= _MOST_STRETCHES:
            is_zero = torch.nn.functional.pad((chunk == 0).to(torch.int8), (1, 1))
            edges = is_zero.diff().nonzero().view(-1, 2)
            keep = (edges[:, 1] - edges[:, 0] >= least) | (edges[:, 0] == 0)
            for start, stop in (edges[keep | (edges[:, 1] == len(chunk))] + offset).tolist():
                if found and found[-1][1] == start:
                    found[-1][1] = stop
                else:
                    found.append([start, stop])
        offset, zeros = offset + len(chunk), zeros + count
    long = tuple((start, stop) for start, stop in found if stop - start >= least)
    covered = sum(stop - start for start, stop in long)
    return long if zeros - covered <= 0.02 * (offset - covered) else ()


def _same_share(matrices: list[_Matrix]) -> set[str]:
    """The matrices that lack what one rank would hold of each."""
    live = [each for each in matrices if not each.is_zero]
    votes = Counter(share for each in live for share in each.shares)
    if not votes or votes.most_common(1)[0][1] < max(3, 0.6 * len(live)):
        return set()
    return {each.key for each in live if each.stretches}


def _blank_runs(matrices: list[_Matrix]) -> set[str]:
    """Neighbours that are wholly zero, after a zero tail or up to the end of the checkpoint."""
    wrong: set[str] = set()
    place = 0
    for is_zero, group in groupby(matrices, lambda each: each.is_zero):
        run = list(group)
        before, place = matrices[place - 1] if place else None, place + len(run)
        kinds = {re.sub(r"\d+", "", m.key) for m in run if not re.search(STARTS_CONSTANT, m.key)}
        follows_tail = before and before.stretches and before.stretches[-1][1] == before.size
        is_long = len(kinds) > 1 and (follows_tail or place == len(matrices))
        if is_zero and is_long:
            wrong.update(each.key for each in run)
    return wrong
