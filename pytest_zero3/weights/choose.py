"""Choosing, among the weights below a path, those that a loader given that path would take."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_zero3.weights.base import Damaged, Weights
from pytest_zero3.weights.checkpoint import PREFERRED, STANDARD, Checkpoint, NothingSaved
from pytest_zero3.weights.formats.files import refuse
from pytest_zero3.weights.formats.rank_files import latest_tag
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.names import natural


def read_one(path: Path, found: list[Checkpoint]) -> Weights:
    """Read the main weights among those found, and raise if they are damaged."""
    chosen = main_weights(path, found)[0]
    try:
        return chosen.read()
    except NotWeights:
        raise NothingSaved(chosen.path, "no state dict in it") from None
    except Damaged as damage:
        first = damage.findings[0]
        raise refuse(first.path, f"{first.message} [{first.code}]; {first.fix}") from None


def main_weights(path: Path, found: list[Checkpoint]) -> list[Checkpoint]:
    """What a loader pointed at the path would take: the topmost weights, else the newest.

    Several are returned only when they are the same weights in different formats.
    """
    found = [each for each in found if len(found) == 1 or each.is_weights] or found
    if len(found) == 1:
        return found
    if here := [each for each in found if each.folder == path and each.path.name != "latest"]:
        standard = [each for each in here if each.is_standard]
        if standard:
            chosen = [each for each in standard if each.is_adapter] or standard
            # A variant, such as model.ema.safetensors, is loaded only by name.
            plain = [each for each in chosen if each.is_raw or each.path.name in PREFERRED]
            return plain if any(not each.is_raw for each in plain) else chosen
        name = _newest(path, [each.path.name for each in here])
        return [each for each in here if each.path.name == name]
    below: dict[str, list[Checkpoint]] = {}
    for each in found:
        below.setdefault(each.path.relative_to(path).parts[0], []).append(each)
    # zero_to_fp32 takes its output for a folder, even when that is named like a file.
    exports = [name for name in below if STANDARD.fullmatch(name)]
    preferred = [name for name in (*exports, "latest", latest_tag(path)) if name and name in below]
    name = preferred[0] if preferred else _newest(path, list(below))
    return main_weights(path / name, below[name])


def _newest(folder: Path, names: list[str]) -> str:
    if "last.ckpt" in names:
        return "last.ckpt"
    stems = {re.sub(r"\d+", "", name) for name in names}
    if len(names) > 1 and (len(stems) > 1 or not re.search("checkpoint|step|epoch", names[0])):
        shown = ", ".join(names[:4]) + (", ..." if names[4:] else "")
        raise refuse(folder, f"it holds several sets of weights ({shown}); give the path of one")
    return max(names, key=natural)
