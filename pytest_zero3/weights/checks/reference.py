"""Weights against a reference, each taken in the layout that loading would give it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.checks.architecture import architecture_of
from pytest_zero3.weights.checks.keys import ComparePairs, compare_specs, pair_keys
from pytest_zero3.weights.checks.scan import Progress
from pytest_zero3.weights.checks.values import Tolerance, compare_values
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.loading.isolation import Unchecked
from pytest_zero3.weights.loading.views import as_loaded

SavedKeys = dict[str, tuple[str, ...]]


def compare(
    saved: Weights,
    truth: Weights,
    pool: Weights,
    tolerance: Tolerance | None,
    progress: Progress,
    compare_pairs: ComparePairs | None = None,
) -> tuple[list[Finding], set[str]]:
    """Returns the findings, and the saved keys that have the reference's shapes.

    Without a tolerance, values are not compared. ``pool`` is searched for misplaced tensors.
    """
    is_whole = pool is truth
    saved, truth, behind = _in_one_layout(saved, truth)
    pairs, findings = pair_keys(saved, truth)
    pairs, unlike = compare_specs(saved, truth, pairs, dtypes=tolerance is not None)
    findings += unlike
    if compare_pairs:
        findings += compare_pairs(saved, truth, pairs)
    elif tolerance is not None:
        pool = truth if is_whole else pool
        findings += compare_values(saved, truth, pairs, tolerance, pool, progress)

    def as_saved(key: str) -> str:  # A fused tensor has no one name in the file.
        return behind[key][0] if len(behind.get(key, ())) == 1 else key

    named = [replace(f, keys=tuple(dict.fromkeys(map(as_saved, f.keys)))) for f in findings]
    return named, {source for key, _ in pairs for source in behind.get(key, [key])}


def _in_one_layout(saved: Weights, truth: Weights) -> tuple[Weights, Weights, SavedKeys]:
    """``save_pretrained`` may rename, split, permute and leave out the tensors of a model."""
    has_live_keys = truth.format == "snapshot" or truth.is_raw
    if saved.specs.keys() == truth.specs.keys() and not has_live_keys:
        return saved, truth, {}
    if saved.config is None:
        truth, _, unsaved = _loaded(truth, saved.specs)
        kept = {
            key: spec for key, spec in saved.specs.items() if key in truth or key not in unsaved
        }
        return replace(saved, specs=kept), truth, {}
    if truth.config is not None:
        truth = _loaded(truth, None)[0]
    saved, behind, unsaved = _loaded(saved, truth.specs)
    return saved, replace(truth, optional=truth.optional | unsaved), behind


def _loaded(
    weights: Weights, known: Mapping[str, Spec] | None
) -> tuple[Weights, SavedKeys, frozenset[str]]:
    """The weights as loaded, the saved keys behind them, and the keys that are never saved."""
    try:
        if weights.config is not None:
            architecture = architecture_of(weights)
            view, behind = as_loaded(weights, architecture, known or architecture.shapes)
            return view, behind, architecture.ignored_on_save
    except Unchecked:
        pass
    return weights, {}, frozenset()
