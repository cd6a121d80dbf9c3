"""Keys and shapes against the model that transformers builds from ``config.json``."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from packaging.version import InvalidVersion, Version

from pytest_zero3 import libraries
from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.checks.config_result import ConfigResult, Coverage
from pytest_zero3.weights.checks.packed import Unpacked, unpack
from pytest_zero3.weights.checks.shapes import mismatch
from pytest_zero3.weights.findings import CONFIG_NEEDS, Finding, Tally, finding
from pytest_zero3.weights.loading.architecture import Architecture, Fit
from pytest_zero3.weights.loading.isolation import Unchecked
from pytest_zero3.weights.loading.models import has_remote_code, model_classes, named_class
from pytest_zero3.weights.loading.renaming import Route
from pytest_zero3.weights.names import OUTPUT_EMBEDDING, common_prefix

#: SpecAugment's mask is used in training alone, and published speech models leave it out.
_TRAINING_ONLY = "masked_spec_embed"


@dataclass
class _Trial:
    """The saved tensors, tried on one class."""

    architecture: Architecture
    unpacked: Unpacked
    fit: Fit

    @classmethod
    def of(cls, config: Mapping[str, Any], name: str, specs: Mapping[str, Spec]) -> _Trial:
        architecture = Architecture.of(config, name, len(specs))
        unpacked = unpack(specs, config, architecture)
        return cls(architecture, unpacked, architecture.fit(unpacked.specs))

    @property
    def distance(self) -> tuple[int, int]:
        return len(self.fit.unexpected), len(self.fit.missing) + len(self.fit.misfits)

    @property
    def has_other_layout(self) -> bool:
        return bool(self.fit.missing and self.fit.unexpected)


def check_architecture(weights: Weights) -> ConfigResult:
    """Raises `Unchecked` where transformers cannot say which keys are due."""
    return _judged(weights)[1]


def architecture_of(weights: Weights) -> Architecture:
    return _judged(weights)[0]


def _judged(weights: Weights) -> tuple[Architecture, ConfigResult]:
    assert weights.config is not None
    return _judge(json.dumps(weights.config), tuple(weights.specs.items()))


@lru_cache(maxsize=8)  # The checkpoints of one run are all alike.
def _judge(text: str, items: tuple[tuple[str, Spec], ...]) -> tuple[Architecture, ConfigResult]:
    config, specs = json.loads(text), dict(items)
    trial = _best_trial(config, specs)
    architecture, fit = trial.architecture, trial.fit
    if not fit.loaded and (prefix := common_prefix(specs, architecture.on_disk)):
        wrong = finding("key-prefix", f"every key starts with {prefix!r}", keys=specs)
        return architecture, ConfigResult(Coverage(architecture.name), [wrong])
    doubt = _doubt(config, architecture)
    if reason := (trial.has_other_layout and doubt) or _other_release(config, trial):
        raise Unchecked(f"its keys are not those of transformers' {architecture.name}: {reason}")

    spare = {part: keys for part, keys in _dispensable(trial).items() if keys}
    without = f" without its {' or '.join(spare)}" if spare else ""
    against, excused = architecture.name + without, set().union(*spare.values())

    tally = Tally()
    for route, targets in fit.misfits:
        _add_misfit(tally, trial, route, targets)
    _add_missing(tally, architecture, [key for key in fit.missing if key not in excused])
    for key in _beyond_config(trial):
        tally.add("config-mismatch", key, "there are more layers than config.json says")
    findings = [_with_writer(each, config) for each in trial.unpacked.findings + tally.findings()]
    unchecked = None
    if doubt and named_class(config) != architecture.name:
        unchecked = f"{doubt}, so only the keys that it shares with {against} were checked"
    vouched = fit.loaded.intersection(specs).difference(trial.unpacked.packed)
    return architecture, ConfigResult(Coverage(against, unchecked), findings, frozenset(vouched))


def _best_trial(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> _Trial:
    """Try the class that the config names. If the keys speak of another, try the type's others."""
    first, *others = model_classes(config)
    best = _Trial.of(config, first, specs)
    is_named = first == named_class(config)
    if not (best.has_other_layout if is_named else best.fit.unexpected):
        return best
    for name in others:
        with suppress(Unchecked):
            trial = _Trial.of(config, name, specs)
            # A stale name, as config.save_pretrained leaves, gives way only to another whole head.
            is_other_head = trial.distance == (0, 0) and trial.architecture.head
            if is_other_head or (not is_named and trial.distance < best.distance):
                best = trial
        if best.distance == (0, 0):
            break
    return best


def _doubt(config: Mapping[str, Any], architecture: Architecture) -> str | None:
    """Why the weights may be those of a class that transformers does not have."""
    name = named_class(config)
    if has_remote_code(config):
        return "config.json names remote code, which is never run"
    if name and name != architecture.name and name not in model_classes(config):
        return f"transformers has no class {name[:80]!r}"
    return None


def _releases(config: Mapping[str, Any]) -> tuple[Version, Version]:
    """The release of transformers that wrote the config, if it says, and the installed one."""
    installed = Version(libraries.version("transformers") or "0")
    try:
        return Version(str(config.get("transformers_version"))), installed
    except InvalidVersion:
        return installed, installed


def _other_release(config: Mapping[str, Any], trial: _Trial) -> str | None:
    """Say so if what does not fit may be right for the release that wrote it."""
    writer, installed = _releases(config)
    shapes, missing = trial.architecture.shapes, trial.fit.missing
    # The major releases differ in what they tie where the config is silent.
    held = {trial.unpacked.specs[key].shape for key in trial.fit.loaded} if missing else set()
    may_be_tied = config.get("tie_word_embeddings") is not False and all(
        OUTPUT_EMBEDDING.search(key.replace(".bias", ".weight")) and shapes[key] in held
        for key in missing
    )
    if (
        (writer > installed and trial.has_other_layout)
        or (writer.major > installed.major and trial.fit.misfits)
        or (writer.major != installed.major and missing and may_be_tied and not trial.fit.misfits)
    ):
        return f"transformers {writer} wrote it, and {installed} is installed"
    return None


def _with_writer(found: Finding, config: Mapping[str, Any]) -> Finding:
    writer, installed = _releases(config)
    if found.code != "missing-keys" or writer.major == installed.major:
        return found
    note = f"; or transformers {writer}, which wrote it, did without what {installed} looks for"
    return replace(found, cause=found.cause + note)


def _dispensable(trial: _Trial) -> dict[str, set[str]]:
    """The missing keys of each part that a sound save may lack altogether."""
    architecture, missing = trial.architecture, set(trial.fit.missing)
    return {
        "head": missing & architecture.head if _is_headless(trial) else set(),
        "pooler": {key for keys in architecture.poolers if keys <= missing for key in keys},
        "training mask": {key for key in missing if key.endswith(_TRAINING_ONLY)},
    }


def _is_headless(trial: _Trial) -> bool:
    """Whether a base model was saved under the config of one with a head, as embedders are."""
    architecture = trial.architecture
    if not architecture.head.intersection(trial.fit.missing):
        return False
    saved = trial.unpacked.specs.keys()
    return saved.isdisjoint(architecture.shapes) and saved.isdisjoint(architecture.on_disk)


def _add_missing(tally: Tally, architecture: Architecture, keys: list[str]) -> None:
    shapes = {key: architecture.shapes[key] for key in keys}
    for key, shape in (architecture.renaming.on_disk(shapes) if shapes else {}).items():
        tally.add("missing-keys", key, CONFIG_NEEDS, expected=str(list(shape)))


def _add_misfit(tally: Tally, trial: _Trial, route: Route, targets: list[str]) -> None:
    """Name the saved tensors at fault. Of many that are fused on loading, that is often one."""
    architecture, saved = trial.architecture, trial.unpacked.specs
    shapes = {key: architecture.shapes[key] for key in targets}
    if route.converter is None:
        due = dict.fromkeys(route.sources, shapes[route.target])
    else:
        due = architecture.renaming.on_disk(shapes)
    faults = [key for key in due if key not in saved or saved[key].shape != due[key]]
    if not faults or due.keys().isdisjoint(route.sources):
        said = f"tensors that load as {list(shapes[route.target])} by config.json"
        for key in route.sources:
            tally.add("config-mismatch", key, expected=said, found=saved[key].dims)
        return
    for key in faults:
        if key in saved:
            code = mismatch(saved[key], due[key]) or "config-mismatch"
            tally.add(code, key, expected=f"{list(due[key])} by config.json", found=saved[key].dims)
        else:
            tally.add("missing-keys", key, CONFIG_NEEDS, expected=str(list(due[key])))


def _beyond_config(trial: _Trial) -> list[str]:
    """Keys of surplus layers. A last layer for multi-token prediction has other keys too."""
    names = trial.fit.unexpected
    layers = {
        _layer_of(k) for k, name in names.items() if trial.architecture.is_beyond_config(name)
    }
    known = [*trial.fit.loaded, *trial.architecture.on_disk] if layers else []
    kinds = {re.sub(r"\d+", "", key) for key in known}
    layers -= {_layer_of(key) for key in names if re.sub(r"\d+", "", key) not in kinds}
    return [key for key in names if _layer_of(key) in layers]


def _layer_of(key: str) -> tuple[str, ...]:
    parts = key.split(".")
    return tuple(parts[: next((n + 1 for n, part in enumerate(parts) if part.isdecimal()), 0)])
