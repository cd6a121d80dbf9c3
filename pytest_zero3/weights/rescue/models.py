"""Plans the folder of a full run, as ``from_pretrained`` loads it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import FLOATS, Spec, Weights, tie_groups
from pytest_zero3.weights.checks.keys import ties_embeddings
from pytest_zero3.weights.loading.architecture import Architecture
from pytest_zero3.weights.loading.isolation import Unchecked
from pytest_zero3.weights.loading.models import has_remote_code, model_classes, named_class
from pytest_zero3.weights.loading.renaming import Renaming, Route
from pytest_zero3.weights.names import INPUT_EMBEDDING, OUTPUT_EMBEDDING
from pytest_zero3.weights.rescue.beside import MODEL_CONFIG, Beside, Config
from pytest_zero3.weights.rescue.plan import Entries, Entry, Export, FolderPlan
from pytest_zero3.weights.rescue.source import under
from pytest_zero3.weights.streaming import same_bits

if TYPE_CHECKING:
    from torch import Tensor


def plan_plain(entries: Entries) -> FolderPlan:
    """Every name of a tied weight is kept, as a strict ``load_state_dict`` wants them all."""
    file = Path("model.safetensors")
    call = "model.load_state_dict(safetensors.torch.load_file({!r}))"
    return FolderPlan(
        "a state dict", lambda out: call.format(str(out / file)), [Export(file, entries)]
    )


def plan_model(entries: Entries, beside: Beside, quick: bool, notes: list[str]) -> FolderPlan:
    assert beside.model is not None
    config = _with_dtype(beside.model.values, _main_dtype(entries))
    other: Entries = {}
    if found := None if quick else _find_model(config, entries):
        architecture, prefix = found
        entries, other = under(entries, prefix)
        if named_class(config) != architecture.name and not has_remote_code(config):
            config["architectures"] = [architecture.name]
        entries = _in_saved_layout(_tied_once(entries, architecture), architecture)
    elif ties_embeddings(config):
        ties = _ties(entries)
        entries = {
            key: each
            for key, each in entries.items()
            if not (
                OUTPUT_EMBEDDING.search(key) and any(map(INPUT_EMBEDDING.search, ties.get(key, ())))
            )
        }
    name = named_class(config) or str(config.get("_class_name") or "AutoModel")
    stem = "model" if "model_type" in config else "diffusion_pytorch_model"
    files = beside.companions() | {Path(MODEL_CONFIG): Config(beside.model.path, config).text()}
    export = Export(Path(f"{stem}.safetensors"), entries, config)
    plan = FolderPlan(name, lambda out: f"{name}.from_pretrained({str(out)!r})", [export], files)
    plan.add_other(other, notes)
    return plan


def _main_dtype(entries: Entries) -> str | None:
    sizes: Counter[str] = Counter()
    for entry in entries.values():
        sizes[entry.spec.dtype] += entry.spec.numel if entry.spec.dtype in FLOATS else 0
    return next((name for name, size in sizes.most_common(1) if size), None)


def _with_dtype(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """``from_pretrained`` casts to the config's dtype, which is often the base model's."""
    changed = dict(config)
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            changed[name] = _with_dtype(value, dtype)
        elif name in ("dtype", "torch_dtype") and value in tuple(FLOATS):
            changed[name] = dtype or value
    return changed


def _find_model(config: Mapping[str, Any], entries: Entries) -> tuple[Architecture, str] | None:
    """The class that the keys are from, and the path to it in whatever module was trained."""
    best: tuple[tuple[int, int], Architecture, list[str]] | None = None
    try:
        names = list(model_classes(config))
    except Unchecked:
        return None
    for name in names:
        with suppress(Unchecked):
            architecture = Architecture.of(config, name, len(entries))
            if votes := _prefixes(entries, architecture):
                most = max(votes.values())
                score = most, most - len(architecture.shapes)
                if best is None or score > best[0]:
                    best = score, architecture, [each for each in votes if votes[each] == most]
                if score == (len(entries), 0):
                    break
    if best is None or best[0][0] <= -best[0][1]:  # Most keys are another release's, or on disk.
        return None
    _, architecture, prefixes = best
    trained = [
        prefix
        for prefix in prefixes
        if any(key.startswith(prefix) and e.key in e.source.trained for key, e in entries.items())
    ]
    if len(prefixes := trained or prefixes) > 1:
        choices = " or ".join(f"--prefix {each}" for each in sorted(prefixes))
        raise Zero3Error(f"it holds several {architecture.name}s; choose one with {choices}")
    return architecture, prefixes[0]


def _prefixes(entries: Entries, architecture: Architecture) -> Counter[str]:
    """For each prefix, how many of the model's keys follow it."""
    votes: Counter[str] = Counter()
    for key in entries:
        for cut in (0, *(match.end() for match in re.finditer(r"\.", key))):
            if key[cut:] in architecture.shapes:
                votes[key[:cut]] += 1
    return votes


def _ties(entries: Entries) -> dict[str, tuple[str, ...]]:
    return tie_groups({key: e.source.ties.get(e.key, e.key) for key, e in entries.items()})


def _tied_once(entries: Entries, architecture: Architecture) -> Entries:
    """Keep one name of each weight that loading ties. Given both, it may leave them untied."""
    model, spare = architecture.model, set()
    declared = getattr(model, "all_tied_weights_keys", None) or model._tied_weights_keys or ()
    for key, names in _ties(entries).items():
        shared = [name for name in architecture.ties.get(key, ()) if name in names]
        is_restored = any(re.search(pattern, key) for pattern in declared)
        sources = [name for name in shared if not any(re.search(p, name) for p in declared)]
        if is_restored and shared and key != (sources or shared)[0]:
            spare.add(key)
    return {key: each for key, each in entries.items() if key not in spare}


def _in_saved_layout(entries: Entries, architecture: Architecture) -> Entries:
    """Rename and split tensors as ``save_pretrained`` does, which other programs expect.

    Where loading would not undo that, they stay as they are in the model, which loads too.
    """
    renaming, known = architecture.renaming, architecture.shapes
    live = {key: each for key, each in entries.items() if known.get(key) == each.spec.shape}
    on_disk = renaming.on_disk({key: each.spec.shape for key, each in live.items()})
    specs = {key: Spec(shape, "float32") for key, shape in on_disk.items()}
    made: Entries = {}
    covered: list[str] = []
    reverted = lru_cache(maxsize=1)(lambda number: _revert(renaming, *groups[number]))
    groups: list[tuple[Route, Entries]] = []
    for route in renaming.routes(specs, known):
        targets = renaming.specs(route, specs) or {}
        if not targets or any(
            k not in live or live[k].spec.shape != targets[k].shape for k in targets
        ):
            return entries
        covered += targets
        if route.converter is None:
            made.update(dict.fromkeys(route.sources, live[route.target]))
            continue
        groups.append((route, {key: live[key] for key in targets}))
        dtype = live[next(iter(targets))].spec.dtype
        parts = {key: Spec(on_disk[key], dtype) for key in route.sources}
        load = partial(lambda number, key: reverted(number)[key], len(groups) - 1)
        converted = Weights("mapping", parts, load)
        made.update({key: Entry(parts[key], converted, key) for key in parts})
    if sorted(covered) != sorted(live):
        return entries
    return made | {key: each for key, each in entries.items() if key not in live}


def _revert(renaming: Renaming, route: Route, entries: Entries) -> dict[str, Tensor]:
    live = {key: each.load() for key, each in entries.items()}
    saved = renaming.revert(dict(live))
    loaded = renaming.convert(route, saved.__getitem__)
    if not all(same_bits(loaded[key], live[key]) for key in live):
        problem = f"transformers does not load {route.target} as it saves it"
        raise Zero3Error(f"{problem}; with --quick the tensors keep the model's own layout")
    return saved
