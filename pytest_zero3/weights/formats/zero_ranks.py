"""A raw DeepSpeed checkpoint: one tag's folder, with the weights spread over the ranks' files.

The weights are put together here and not by ``zero_to_fp32``, which is among the savers judged.
Trained parameters are the optimizer's master copies, since those are what a resumed run uses.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_zero3.weights.base import Damaged, Parts, Spec, Weights, tie_groups
from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats.files import damaged, describe_exception
from pytest_zero3.weights.formats.rank_evidence import compare_copies, require_one_save
from pytest_zero3.weights.formats.rank_files import RankFile, Tag, load_tag
from pytest_zero3.weights.formats.universal import parameter_files, universal_parts
from pytest_zero3.weights.names import without_wrappers

if TYPE_CHECKING:
    from torch import Tensor


class _Concatenation:
    """Flat tensors from the ranks' files, read as if laid end to end."""

    def __init__(self, pieces: list[tuple[RankFile, Tensor]]) -> None:
        self._pieces = [(file, flat.detach().reshape(-1)) for file, flat in pieces]
        self._starts = [0, *accumulate(flat.numel() for _, flat in pieces)]
        self.numel = self._starts[-1]
        self.dtype = Spec.of(pieces[0][1]).dtype

    def views(self, start: int, count: int) -> Iterator[tuple[int, Tensor]]:
        """The stretch, as a view of each piece that it touches, with that piece's number."""
        place = bisect_right(self._starts, start) - 1
        while count > 0:
            offset = start - self._starts[place]
            view = self._pieces[place][1][offset : offset + count]
            yield place, view
            start, count, place = start + len(view), count - len(view), place + 1

    def read(self, start: int, count: int) -> list[Tensor]:
        copies = (self._pieces[place][0].copy(view) for place, view in self.views(start, count))
        return [self._pieces[0][1][:0], *copies]


class _Place(NamedTuple):
    """Where a parameter lies among the partitions of its group, below stage 3."""

    run: _Concatenation
    start: int
    spec: Spec


def _join(runs: list[_Concatenation], start: int, count: int, shape: tuple[int, ...]) -> Tensor:
    import torch

    flat = torch.cat([part for run in runs for part in run.read(start, count)])
    return flat[: math.prod(shape)].view(shape)


def read_zero_ranks(folder: Path) -> Weights:
    tag = load_tag(folder)
    try:
        return _assemble(tag)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        found = f"another layout ({type(error).__name__}: {describe_exception(error)})"
        raise damaged(folder, found, "DeepSpeed's rank files") from None


def _trained(tag: Tag) -> tuple[Parts, list[Finding]]:
    """The parameters that the optimizer holds, and what is amiss short of their loss."""
    groups = tag.models[0].content.get("param_shapes") or []
    if tag.is_universal:
        return universal_parts(tag), []
    if not tag.optimizers:
        return {}, [finding("cannot-resume")] if groups else []
    if tag.is_stage3:
        parts, places = _stage3(groups, tag.optimizers), {}
    else:
        places = _stage2(groups, tag.optimizers)
        parts = {
            name: (spec, partial(_join, [run], start, spec.numel, spec.shape))
            for name, (run, start, spec) in places.items()
        }
    require_one_save(tag)
    return parts, compare_copies(tag, _both_copies(places, tag.models[0].content["module"]))


def _both_copies(
    places: Mapping[str, _Place], module: Mapping[str, Any]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    for name, (run, start, spec) in places.items():
        if name in module and tuple(module[name].shape) == spec.shape:
            flat = module[name].detach().reshape(-1)
            for rank, view in run.views(start, spec.numel):
                if len(view):
                    yield rank, view, flat[: len(view)]
                flat = flat[len(view) :]


def _assemble(tag: Tag) -> Weights:
    import torch

    first, stage3 = tag.models[0], tag.is_stage3
    module: Parts = {
        name: (Spec.of(tensor), partial(first.copy, tensor.detach()))
        for name, tensor in first.content["module"].items()
        if isinstance(tensor, torch.Tensor)
    }
    if not tag.optimizers:
        require_one_save(tag)
    trained, findings = _trained(tag)
    whole = (_frozen(tag.models) if stage3 else {}) | trained

    # Parameters go by named_parameters(), which keeps wrapper names that state_dict() drops.
    def key(name: str) -> str:
        return name if name in module else without_wrappers(name)

    parts = {**module, **{key(name): part for name, part in whole.items()}}
    sources = {name: name for name in parts}
    for alias, source in dict(first.content.get("shared_params") or {}).items():
        alias, source = key(alias), key(source)
        if source not in parts:  # Frozen and left out, but for its second name.
            parts.pop(alias, None)
        elif stage3 or (alias in parts and parts[alias][0].shape == parts[source][0].shape):
            parts[alias], sources[alias] = parts[source], source
    by_design = [name for name, (spec, _) in trained.items() if not spec.numel]
    files = [file.path for file in tag.models + tag.optimizers]
    return Weights(
        "deepspeed-universal" if tag.is_universal else "deepspeed",
        {name: spec for name, (spec, _) in parts.items()},
        lambda name: parts[name][1](),
        tag.folder,
        findings,
        ties=tie_groups(sources),
        world_size=max(len(tag.models), len(tag.optimizers)),
        # ZeRO leaves buffers alone, and states the whole shape of each trained parameter.
        vouched=frozenset(map(key, [*(first.content.get("buffer_names") or ()), *by_design])),
        torch_files=(*files, *(parameter_files(tag).values() if tag.is_universal else ())),
    )


def _frozen(models: list[RankFile]) -> Parts:
    parts: Parts = {}
    for name, size in (models[0].content.get("frozen_param_shapes") or {}).items():
        run = _Concatenation(
            [(file, file.content["frozen_param_fragments"][name]) for file in models]
        )
        spec = Spec(tuple(size), run.dtype)
        _require(models[0].path.parent, spec.numel, run.numel, slack=len(models))
        parts[name] = spec, partial(_join, [run], 0, spec.numel, spec.shape)
    return parts


def _stage3(groups: list[Mapping[str, Any]], optimizers: list[RankFile]) -> Parts:
    """Locate stage-3 parameters. Each rank holds an equal, padded slice of each, in order."""
    runs = [
        _Concatenation([(file, flat) for flat in file.optimizer["fp32_flat_groups"]])
        for file in optimizers
    ]
    parts: Parts = {}
    start = 0
    for name, size in (item for group in groups for item in group.items()):
        spec = Spec(tuple(size), runs[0].dtype)
        count = -(-spec.numel // len(runs))
        parts[name] = spec, partial(_join, runs, start, count, spec.shape)
        start += count
    for file, run in zip(optimizers, runs, strict=True):
        _require(file.path, start, run.numel, slack=0)
    return parts


def _stage2(groups: list[Mapping[str, Any]], optimizers: list[RankFile]) -> dict[str, _Place]:
    """Locate stage-1 and stage-2 parameters. Each rank holds a stretch of each flattened group."""
    states = [file.optimizer for file in optimizers]
    paddings = states[0].get("param_alignment_paddings")
    parts: dict[str, _Place] = {}
    for number, group in enumerate(groups):
        flats = [state["single_partition_of_fp32_groups"][number] for state in states]
        run = _Concatenation(list(zip(optimizers, flats, strict=True)))
        start = end = 0
        for place, (name, size) in enumerate(group.items()):
            spec = Spec(tuple(size), run.dtype)
            parts[name] = _Place(run, start, spec)
            end = start + spec.numel
            start = end + (paddings[number][place] if paddings else 0)
        _require(optimizers[0].path.parent, end, run.numel, start - end + 2 * len(optimizers))
    return parts


def _require(path: Path, needed: int, held: int, slack: int) -> None:
    if not needed <= held <= needed + slack:
        raise Damaged(
            finding(
                "partial-tensors",
                "the ranks' partitions do not add up to the parameters",
                path=path,
                expected=f"{needed:,} values",
                found=f"{held:,}",
                cause="the rank files come from different models or saves",
                fix="save again under a new tag",
            )
        )
