"""Tells the owner of a broken export when its weights survive in the rank files beside it."""

from __future__ import annotations

from dataclasses import replace

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.checkpoint import Checkpoint
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.formats.rank_files import latest_tag
from pytest_zero3.weights.formats.zero_ranks import read_zero_ranks
from pytest_zero3.weights.peft_names import saved_name

_LOST = {"no-tensors", "empty-tensors", "partial-tensors", "missing-file", "damaged-file"}


def with_recovery(checkpoint: Checkpoint, findings: list[Finding]) -> list[Finding]:
    """Add a hint to each finding whose lost weights the rank files still hold."""
    if checkpoint.is_raw or not any(each.code in _LOST for each in findings):
        return findings
    try:
        tag = latest_tag(checkpoint.folder)
        tags = [checkpoint.folder / tag] if tag else list(checkpoint.folder.glob("global_step*"))
        if len(tags) != 1 or tags[0].parent != checkpoint.folder:
            return findings
        raw = read_zero_ranks(tags[0])
    except (Damaged, Zero3Error, OSError, ValueError):
        return findings
    whole = {key for key, spec in raw.specs.items() if spec.numel}
    whole |= {saved_name(key) for key in whole}
    note = f"; the trained weights survive in {tags[0].name}/, and read_weights() loads them"
    return [
        replace(each, fix=each.fix + note)
        if each.code in _LOST
        and whole
        and whole.issuperset(each.keys)
        and not str(each.path).endswith("config.json")
        else each
        for each in findings
    ]
