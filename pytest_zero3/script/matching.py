"""Which live weights a saved set should equal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from pytest_zero3.script import lora_files, merged
from pytest_zero3.script.moments import LiveModel, renamed
from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.checkpoint import Checkpoint
from pytest_zero3.weights.names import common_prefix, without_wrappers
from pytest_zero3.weights.peft_names import looks_like_lora


@dataclass(frozen=True)
class Truth:
    model: LiveModel
    weights: Weights
    #: The keys of `weights` whose values are known.
    known: set[str]
    #: The name of the adapter that `weights` are, or None for the whole model.
    adapter: str | None = None
    #: The live key for each key of `weights` that is saved under another name, as an adapter's is.
    sources: Mapping[str, str] = field(default_factory=dict)
    #: The keys whose values are not compared, as the script may have merged an adapter into them.
    adapted: frozenset[str] = frozenset()

    def has_values_for(self, saved: Weights) -> bool:
        """A key that is in neither may be one that the saver renamed, from any of the model's."""
        unknown = self.weights.specs.keys() - self.known
        is_renamed = not saved.specs.keys() <= self.weights.specs.keys()
        return not (unknown if is_renamed else unknown.intersection(saved))

    def is_all_persistent(self, saved: Weights) -> bool:
        """Whether ZeRO-3 keeps all these parameters whole, so that they needed no gathering."""
        keys = tuple(f".{self.sources.get(key, key)}" for key in saved)
        # A file may hold a part of the model, under shorter keys.
        found = {v for k, v in self.model.persists.items() if f".{k}".endswith(keys)}
        return found == {True}


def truths(
    found: Checkpoint,
    saved: Weights,
    models: list[LiveModel],
    *,
    is_one_of_each: bool = False,
    is_export: bool = False,
) -> list[Truth]:
    """All that these weights may rightly equal, the likeliest first.

    ``is_one_of_each`` says that other ranks wrote files of their own at the same line, and
    ``is_export`` that these were converted from rank files.
    """
    order = ("saver", "trained", "other")
    views = ("filed",) if found.is_raw else ("own", "whole") if is_one_of_each else ("whole",)
    models = [model for model in models if model.view in ("unsplit", *views)]
    ranked = sorted(models, key=lambda model: order.index(model.role))
    if found.path.name.startswith(lora_files.NAME):
        return list(_of_pipeline(saved, ranked))
    if found.is_raw:
        ranked = [model for model in ranked if model.role == "saver"] or ranked
    fitting = [truth for model in ranked for truth in _of_model(found, saved, model, is_export)]
    # One that leaves some values open must not excuse what another model has saved.
    vague = [each for each in fitting if each.adapted and each.model.role != "saver"]
    exact = [each for each in fitting if not each.adapted or each.model.role == "saver"]
    if not (fitting or found.is_standard or found.is_raw):
        return [truth for model in ranked for truth in _of_parts(saved, model)]
    return exact if any(each.model.role == "saver" for each in exact) else exact + vague


def _of_parts(saved: Weights, model: LiveModel) -> Iterator[Truth]:
    """Each module that has just these keys and shapes, as where a script strips its prefix."""
    whole, known = model.whole()
    first, shapes = next(iter(saved)), {key: spec.shape for key, spec in saved.specs.items()}
    for prefix in (key.removesuffix(first) for key in whole if key.endswith(f".{first}")):
        sources = {key.removeprefix(prefix): key for key in whole if key.startswith(prefix)}
        if {name: whole.specs[key].shape for name, key in sources.items()} == shapes:
            held = {name for name, key in sources.items() if key in known}
            yield Truth(model, renamed(whole, sources), held, sources=sources)


def _of_pipeline(saved: Weights, models: list[LiveModel]) -> Iterator[Truth]:
    if not (live := lora_files.live_tensors(saved, models)):
        return
    first = next(iter(live.values())).model
    weights = Weights(
        "snapshot",
        {name: each.weights.specs[each.key] for name, each in live.items()},
        lambda name: live[name].weights.load(live[name].key),
        optional=frozenset(
            name for name, each in live.items() if each.key in each.weights.optional
        ),
        world_size=first.manifest.world_size,
    )
    known = {name for name, each in live.items() if each.is_known}
    yield Truth(first, weights, known, sources={name: each.source for name, each in live.items()})


def _of_model(
    found: Checkpoint, saved: Weights, model: LiveModel, is_export: bool
) -> Iterator[Truth]:
    names = list(model.manifest.adapters)
    if found.is_adapter:
        for name in [found.folder.name] if found.folder.name in names else names:
            adapter = model.adapter(name)
            if adapter and (model.role == "saver" or _fits(saved, adapter[0])):
                yield Truth(model, *adapter, name, model.manifest.adapters[name].sources)
        return
    whole, known = model.whole()
    plain = None if found.is_raw else merged.as_plain(whole, model.manifest, saved)
    if plain and _fits(saved, plain.weights):
        optional = _optional(found, saved, model, plain.weights, is_export)
        held = {name for name, key in plain.sources.items() if key in known}
        weights = replace(plain.weights, optional=optional)
        yield Truth(model, weights, held, sources=plain.sources, adapted=plain.adapted)
        return
    if not (found.is_standard or _fits(saved, whole)):
        whole, known = _prefixed(whole, known, common_prefix(saved, whole))
    is_own_save = model.role == "saver" and found.is_standard
    if is_own_save or _fits(saved, whole):
        optional = _optional(found, saved, model, whole, is_export)
        yield Truth(model, replace(whole, optional=optional), known)
        return
    for name in names:
        if (adapter := model.adapter(name)) and _fits(saved, adapter[0]):
            yield Truth(model, *adapter, name, model.manifest.adapters[name].sources)


def _fits(saved: Weights, live: Weights) -> bool:
    """Whether most of the saved keys are this model's."""
    names = {without_wrappers(key) for key in live}
    return 2 * sum(without_wrappers(key) in names for key in saved) > len(saved)


def _prefixed(whole: Weights, known: set[str], prefix: str) -> tuple[Weights, set[str]]:
    """The model as a wrapper's state dict names it."""
    return renamed(whole, {prefix + key: key for key in whole}), {prefix + key for key in known}


def _optional(
    found: Checkpoint, saved: Weights, model: LiveModel, whole: Weights, is_export: bool
) -> frozenset[str]:
    manifest, held = model.manifest, set(map(without_wrappers, saved))
    absent = {k for k in whole if held.isdisjoint(map(without_wrappers, whole.ties.get(k, [k])))}
    # A part saved on purpose, under a name of its own, is held only to what it has.
    is_part = any(not key.endswith(manifest.buffers) for key in absent.difference(model.elsewhere))
    if is_part and not (found.is_standard or is_export):
        return frozenset(whole)
    if found.is_raw:
        return frozenset(model.excluded)
    # A model may be saved without its adapters.
    adapters = {key for keys in manifest.adapters.values() for key in keys.own}
    adapters.update(filter(looks_like_lora, absent))
    return frozenset([*manifest.ignored_on_save, *adapters, *model.excluded])
