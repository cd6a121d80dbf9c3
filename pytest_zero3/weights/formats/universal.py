"""The parameters of a universal checkpoint, which ``ds_to_universal`` puts in a file each."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_zero3.weights.base import Damaged, Parts, Spec
from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats.files import damaged, refuse
from pytest_zero3.weights.formats.rank_files import UNIVERSAL, Tag
from pytest_zero3.weights.formats.unpickle import unpickle

if TYPE_CHECKING:
    from torch import Tensor


def parameter_files(tag: Tag) -> dict[str, Path]:
    names = [name for group in tag.models[0].content.get("param_shapes") or [] for name in group]
    if odd := next((name for name in names if "/" in name or name in (".", "..")), None):
        raise refuse(tag.folder, f"the parameter {odd[:100]!r} points outside its folder")
    return {name: tag.folder / UNIVERSAL / name / "fp32.pt" for name in names}


def universal_parts(tag: Tag) -> Parts:
    groups = tag.models[0].content.get("param_shapes") or []
    shapes = {name: tuple(shape) for group in groups for name, shape in group.items()}
    parts: Parts = {}
    broken: list[Finding] = []
    for name, path in parameter_files(tag).items():
        try:
            held = Spec.of(_view(path))
        except Damaged as damage:
            broken += damage.findings
            continue
        spec = Spec(shapes[name], held.dtype)
        parts[name] = spec, partial(_load, path, spec.shape)
        if held.numel != spec.numel:
            sizes = {"expected": spec.dims, "found": held.dims}
            broken.append(finding("partial-tensors", path=path, keys=[name], **sizes))
    if broken:
        raise Damaged(*broken)
    return parts


def _view(path: Path) -> Tensor:
    """Stage 3 gives the flat tensor itself, and the other stages a dict around a shaped one."""
    import torch

    content = unpickle(path)[0]
    tensor = content.get("param") if isinstance(content, Mapping) else content
    if not isinstance(tensor, torch.Tensor):
        raise damaged(path, f"a {type(tensor).__name__}", "a tensor")
    return tensor.detach()


def _load(path: Path, shape: tuple[int, ...]) -> Tensor:
    return _view(path).reshape(shape).clone()
