"""A raw DeepSpeed checkpoint: one tag's folder, with the weights spread over the ranks' files.

The weights are put together here and not by ``zero_to_fp32``, which is among the savers judged.
Trained parameters are the optimizer's master copies, since those are what a resumed run uses.
"""

from __future__ import annotations

import math
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.base import Damaged, Spec, Weights, tie_groups
from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats.files import damaged, describe_exception, refuse
from pytest_zero3.weights.formats.unpickle import unpickle
from pytest_zero3.weights.names import without_wrappers

if TYPE_CHECKING:
    from torch import Tensor

RANK_FILE = re.compile(
    r"(?P<precision>bf16_)?(zero_pp_rank_(?P<rank>\d{1,6})_?)?mp_rank_(?P<slice>\d+)"
    r"_(?P<kind>model|optim)_states\.pt"
)
_MOST_RANKS = 1_000_000


@dataclass
class _RankFile:
    path: Path
    content: Mapping[str, Any]
    copy: Callable[[Tensor], Tensor]


class _Concatenation:
    """Flat tensors from the ranks' files, read as if laid end to end."""

    def __init__(self, pieces: list[tuple[_RankFile, Tensor]]) -> None:
        self._pieces = [(file, flat.detach().reshape(-1)) for file, flat in pieces]
        self._starts = [0, *accumulate(flat.numel() for _, flat in pieces)]
        self.numel = self._starts[-1]
        self.dtype = Spec.of(pieces[0][1]).dtype

    def read(self, start: int, count: int) -> list[Tensor]:
        parts = [self._pieces[0][1][:0]]
        place = bisect_right(self._starts, start) - 1
        while count > 0:
            file, flat = self._pieces[place]
            offset = start - self._starts[place]
            parts.append(file.copy(flat[offset : offset + count]))
            start, count, place = start + len(parts[-1]), count - len(parts[-1]), place + 1
        return parts


def _join(runs: list[_Concatenation], start: int, count: int, shape: tuple[int, ...]) -> Tensor:
    import torch

    flat = torch.cat([part for run in runs for part in run.read(start, count)])
    return flat[: math.prod(shape)].view(shape)


Parts = dict[str, tuple[Spec, Callable[[], "Tensor"]]]


def read_zero_ranks(folder: Path) -> Weights:
    models, optimizers = _rank_files(folder)
    try:
        return _assemble(folder, models, optimizers)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        found = f"another layout ({type(error).__name__}: {describe_exception(error)})"
        raise damaged(folder, found, "DeepSpeed's rank files") from None


def _rank_files(folder: Path) -> tuple[list[_RankFile], list[_RankFile]]:
    """Every rank's model file and optimizer file, loaded, in rank order."""
    names = sorted(os.listdir(folder))
    matches = [match for name in names if (match := RANK_FILE.fullmatch(name))]
    if any(int(match["slice"]) for match in matches) or any(
        re.match(r"layer_\d+.*model_states\.pt|expp_rank_", name) for name in names
    ):
        raise refuse(
            folder,
            "tensor-, pipeline- and expert-parallel checkpoints are not read; check an export",
        )
    files: dict[str, _RankFile] = {}
    broken: list[Finding] = []
    for match in matches:
        path = folder / match[0]
        try:
            content, copy = unpickle(path)
            if not isinstance(content, Mapping):
                raise damaged(path, f"a {type(content).__name__}", "a dict")
            files[match[0]] = _RankFile(path, content, copy)
        except Damaged as damage:
            broken += damage.findings
    if broken:
        raise Damaged(*broken)

    sizes = {_stated_world_size(file) for file in files.values() if "_optim_" in file.path.name}
    sizes = sizes - {0} or {_stated_world_size(file) for file in files.values()} - {0}
    ranks = [int(match["rank"]) for match in matches if match["rank"]]
    size = max(sizes, default=max(ranks, default=0) + 1)
    if len(sizes) > 1 or max(ranks, default=0) >= size:
        raise _mixed(folder, "world sizes")
    stage3 = any(m["rank"] and m["kind"] == "model" for m in matches) or any(
        "fp32_flat_groups" in _optimizer_state(file) for file in files.values()
    )
    models = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(size)]
    models = models if stage3 else ["mp_rank_00_model_states.pt"]
    optimizers = []
    if any(m["kind"] == "optim" for m in matches) or any(
        file.content.get("param_shapes") for file in files.values()
    ):
        precision = next((match["precision"] for match in matches if match["precision"]), "")
        optimizers = [
            f"{precision}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(size)
        ]
    if missing := [name for name in models + optimizers if name not in files]:
        message = f"a rank's file is missing from a world of {size}"
        raise Damaged(*(finding("missing-file", message, path=folder / name) for name in missing))
    return [files[name] for name in models], [files[name] for name in optimizers]


def _optimizer_state(file: _RankFile) -> Mapping[str, Any]:
    state = file.content.get("optimizer_state_dict")
    return state if isinstance(state, Mapping) else {}


def _stated_world_size(file: _RankFile) -> int:
    count = _optimizer_state(file).get("partition_count", file.content.get("dp_world_size"))
    counts = count if isinstance(count, list) else [count]
    return max((n for n in counts if isinstance(n, int) and 0 < n < _MOST_RANKS), default=0)


def _mixed(folder: Path, what: str) -> Damaged:
    return Damaged(
        finding(
            "damaged-file",
            f"the rank files come from different {what}",
            path=folder,
            cause="a save went into a folder that already held another",
            fix="save again under a new tag",
        )
    )


def _assemble(folder: Path, models: list[_RankFile], optimizers: list[_RankFile]) -> Weights:
    import torch

    first = models[0]
    if len({file.content.get("global_steps") for file in models}) > 1:
        raise _mixed(folder, "steps")
    stage3 = first.path.name.startswith("zero_pp_rank")
    module: Parts = {
        name: (Spec.of(tensor), partial(first.copy, tensor.detach()))
        for name, tensor in first.content["module"].items()
        if isinstance(tensor, torch.Tensor)
    }
    whole: Parts = {}
    if stage3:
        whole.update(_frozen(models))
    if optimizers:
        groups = first.content.get("param_shapes") or []
        whole.update((_stage3 if stage3 else _stage2)(groups, optimizers))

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
    return Weights(
        "deepspeed",
        {name: spec for name, (spec, _) in parts.items()},
        lambda name: parts[name][1](),
        folder,
        ties=tie_groups(sources),
        world_size=max(len(models), len(optimizers)),
    )


def _frozen(models: list[_RankFile]) -> Parts:
    parts: Parts = {}
    for name, size in (models[0].content.get("frozen_param_shapes") or {}).items():
        run = _Concatenation(
            [(file, file.content["frozen_param_fragments"][name]) for file in models]
        )
        spec = Spec(tuple(size), run.dtype)
        _require(models[0].path.parent, spec.numel, run.numel, slack=len(models))
        parts[name] = spec, partial(_join, [run], 0, spec.numel, spec.shape)
    return parts


def _stage3(groups: list[Mapping[str, Any]], optimizers: list[_RankFile]) -> Parts:
    """Locate stage-3 parameters. Each rank holds an equal, padded slice of each, in order."""
    runs = [
        _Concatenation([(file, flat) for flat in _optimizer_state(file)["fp32_flat_groups"]])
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


def _stage2(groups: list[Mapping[str, Any]], optimizers: list[_RankFile]) -> Parts:
    """Locate stage-1 and stage-2 parameters. Each rank holds a stretch of each flattened group."""
    states = [_optimizer_state(file) for file in optimizers]
    paddings = states[0].get("param_alignment_paddings")
    parts: Parts = {}
    for number, group in enumerate(groups):
        flats = [state["single_partition_of_fp32_groups"][number] for state in states]
        run = _Concatenation(list(zip(optimizers, flats, strict=True)))
        start = end = 0
        for place, (name, size) in enumerate(group.items()):
            spec = Spec(tuple(size), run.dtype)
            parts[name] = spec, partial(_join, [run], start, spec.numel, spec.shape)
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
