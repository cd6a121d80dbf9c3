"""The tensors that ``from_pretrained`` looks for, and what it would make of a given file."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pytest_zero3.weights.base import Spec, tie_groups
from pytest_zero3.weights.loading.isolation import Unchecked
from pytest_zero3.weights.loading.models import empty_model
from pytest_zero3.weights.loading.renaming import Renaming, Route, Shapes

_KEPT = 16
_built: dict[tuple[str, str], Architecture | Unchecked] = {}


@dataclass
class Fit:
    """The outcome of loading a file into a model, worked out from shapes alone."""

    #: The model's keys that no saved key gives a value, nor a tie.
    missing: list[str] = field(default_factory=list)
    #: The routes whose tensors have other shapes than the model's, with the keys that they are for.
    misfits: list[tuple[Route, list[str]]] = field(default_factory=list)
    #: The saved keys that loading would warn of, each with the name that it was looked up by.
    unexpected: dict[str, str] = field(default_factory=dict)
    #: The saved keys that load.
    loaded: set[str] = field(default_factory=set)


class Architecture:
    """One model class under one config."""

    def __init__(self, config: Mapping[str, Any], name: str, tensors: int) -> None:
        import torch

        self.name = name
        self.model = empty_model(config, name, tensors)
        self.renaming = Renaming(self.model)
        state = self.model.state_dict(keep_vars=True)
        state = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
        self.shapes: Shapes = {key: tuple(each.shape) for key, each in state.items()}
        identities: dict[str, object] = {key: id(each) for key, each in state.items()}
        # transformers 5 ties T5's head whatever the config says, unless the file holds both.
        if config.get("tie_word_embeddings") is False and self._ties_against_config():
            head = self.model.get_output_embeddings()
            names = (k for k, module in self.model.named_modules() if module is head)
            identities.update({f"{k}.weight": k for k in names if f"{k}.weight" in state})
        self.ties = tie_groups(identities)

    @staticmethod
    def of(config: Mapping[str, Any], name: str, tensors: int) -> Architecture:
        """Build it, or take the one built before for an equal config."""
        key = json.dumps(config, sort_keys=True), name
        if key not in _built:
            if len(_built) >= _KEPT:
                del _built[next(iter(_built))]
            try:
                _built[key] = Architecture(config, name, tensors)
            except Unchecked as reason:
                _built[key] = reason
        if isinstance(found := _built[key], Unchecked):
            raise Unchecked(*found.args)
        return found

    def _ties_against_config(self) -> bool:
        return getattr(self.model.config, "tie_word_embeddings", None) is True

    @cached_property
    def on_disk(self) -> Shapes:
        return self.renaming.on_disk(self.shapes)

    @cached_property
    def head(self) -> frozenset[str]:
        """The keys outside the base model, if this class has a base model inside it."""
        prefix = f"{self.model.base_model_prefix}."
        outside = frozenset(key for key in self.shapes if not key.startswith(prefix))
        return outside if len(outside) < len(self.shapes) else frozenset()

    @cached_property
    def poolers(self) -> list[set[str]]:
        """The keys of each pooler that its model can be asked to do without."""
        prefixes = [
            f"{name}.pooler".lstrip(".")
            for name, module in self.model.named_modules()
            if hasattr(module, "base_model_prefix")
            and "add_pooling_layer" in inspect.signature(type(module).__init__).parameters
        ]
        return [{key for key in self.shapes if key.startswith(prefix)} for prefix in prefixes]

    @property
    def ignored_on_save(self) -> frozenset[str]:
        return frozenset(self.model._keys_to_ignore_on_save or ())

    def _is_ignored(self, key: str, kind: str) -> bool:
        patterns = getattr(self.model, f"_keys_to_ignore_on_load_{kind}") or ()
        return any(re.search(pattern, key) for pattern in patterns)

    def fit(self, saved: Mapping[str, Spec]) -> Fit:
        fit = Fit()
        given: set[str] = set()
        for route in self.renaming.routes(saved, self.shapes):
            if route.target not in self.shapes:
                if not self._is_ignored(route.target, "unexpected"):
                    fit.unexpected.update(dict.fromkeys(route.sources, route.target))
                continue
            made = self.renaming.specs(route, saved)
            targets = [key for key in self._targets(route, made) if key in self.shapes]
            given.update(targets)
            if made and all(key in made and made[key].shape == self.shapes[key] for key in targets):
                fit.loaded.update(route.sources)
            else:
                fit.misfits.append((route, targets))
        for key in self.shapes:
            names = self.ties.get(key, (key,))
            # Where every name of a tied weight is gone, it is told once.
            due = [name for name in names if not self._is_ignored(name, "missing")]
            if given.isdisjoint(names) and due[:1] == [key] and key not in self.ignored_on_save:
                fit.missing.append(key)
        return fit

    @staticmethod
    def _targets(route: Route, made: Mapping[str, Spec] | None) -> list[str]:
        patterns = route.converter.target_patterns if route.converter else []
        others = [route.target.replace(patterns[0], each) for each in patterns[1:]]
        return list(dict.fromkeys([route.target, *(made or ()), *others]))

    def is_beyond_config(self, name: str) -> bool:
        """Whether this key would be the model's if a list of its layers were longer."""
        parts = name.removeprefix(f"{self.model.base_model_prefix}.").split(".")
        for prefix in ([], [self.model.base_model_prefix]):
            for place, part in enumerate(parts):
                before = [*prefix, *parts[:place]]
                first = ".".join([*before, "0", *parts[place + 1 :]])
                if part.isdecimal() and len(part) < 9 and first in self.shapes:
                    layers = self.model.get_submodule(".".join(before))
                    if type(layers).__name__ == "ModuleList" and int(part) >= len(layers):
                        return True
        return False
