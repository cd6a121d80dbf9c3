"""The live weights at the moment of a save, as a rank leaves them for the controller."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.manifest import Manifest

#: The most parameters of one model whose values are copied at a save. Of a larger one, only the
#: trained ones are, if they are few enough.
MOST_VALUES = 200_000_000
#: What a file is held to: the whole model, the saving rank's part, or all that rank files hold.
View = Literal["unsplit", "whole", "own", "filed"]


@dataclass(frozen=True)
class LiveModel:
    """One model that a file may have been saved from."""

    manifest: Manifest
    #: ``saver`` for the model whose own method wrote the file, ``trained`` for an engine's with an
    #: optimizer, and ``other`` for the rest.
    role: str
    #: The keys that take no gradient, if the saver was told that it may leave them out.
    excluded: list[str]
    #: The keys that an optimizer has stepped.
    trained: list[str]
    #: Whether its state dict has keys that no parameter or buffer has, as a quantized one's does.
    has_extras: bool
    #: Whether steps were taken that did not change it.
    is_unmoved: bool
    #: A torch file with its values: ``whole``, ``gathered``, ``adapters`` and ``computed``.
    values: str | None
    #: Why values are missing from that file, if any are.
    gap: str | None
    #: For a model that is split by more than ZeRO, there is one of each view.
    view: View = "unsplit"
    #: In the whole of such a model, the keys of which the saving rank has a slice or nothing.
    elsewhere: list[str] = field(default_factory=list)
    #: The kind of parallelism that has split it.
    scheme: str | None = None
    #: For each key of a parameter that ZeRO-3 manages, whether it stays whole between steps.
    persists: dict[str, bool] = field(default_factory=dict)
    #: The keys that take no gradient.
    frozen: list[str] = field(default_factory=list)

    @cached_property
    def _stored(self) -> dict[str, Any]:
        if self.values is None:
            return {"whole": {}, "gathered": {}, "adapters": {}, "computed": {}}
        import torch

        return dict(torch.load(self.values, weights_only=True, mmap=True))

    def whole(self) -> tuple[Weights, set[str]]:
        """The whole model, and the keys whose values are known."""
        values, manifest = self._stored["whole"], self.manifest
        weights = Weights(
            "snapshot",
            manifest.specs,
            values.__getitem__,
            ties=manifest.ties,
            # A script may change a parameter while it is gathered, and save that.
            per_rank={key: (each,) for key, each in self._stored["gathered"].items()},
            world_size=manifest.world_size,
        )
        return weights, set(values)

    def adapter(self, name: str) -> tuple[Weights, set[str]] | None:
        """The same for one adapter, under its saved keys. None where those cannot be told."""
        keys, gathered = self.manifest.adapters[name], self._stored["gathered"]
        values = self._stored["adapters"].get(name, {})
        if not values and keys.has_prompt:
            return None
        specs = {saved: self.manifest.specs[live] for saved, live in keys.sources.items()}
        if values:
            optional = {key: specs[key] for key in keys.optional}
            specs = optional | {key: Spec.of(each) for key, each in values.items()}
        weights = Weights(
            "adapter",
            specs,
            values.__getitem__,
            optional=frozenset(keys.optional),
            computed=frozenset(self._stored["computed"].get(name, ())),
            per_rank={k: (gathered[live],) for k, live in keys.sources.items() if live in gathered},
            world_size=self.manifest.world_size,
        )
        return weights, set(values)


def renamed(live: Weights, sources: Mapping[str, str]) -> Weights:
    """The weights that ``sources`` lists, each under the name that it has there."""
    names, copies = {key: name for name, key in sources.items()}, live.per_rank or {}
    ties = {name: live.ties[key] for name, key in sources.items() if key in live.ties}
    return replace(
        live,
        specs={name: live.specs[key] for name, key in sources.items()},
        load=lambda name: live.load(sources[name]),
        ties={name: tuple(names[k] for k in keys if k in names) for name, keys in ties.items()},
        per_rank={name: copies[key] for name, key in sources.items() if key in copies},
    )


def encode(models: list[LiveModel]) -> str:
    return json.dumps([asdict(each) for each in models])


def read_moment(file: str) -> list[LiveModel]:
    entries = json.loads(Path(file).read_text())
    return [
        LiveModel(**each | {"manifest": Manifest.from_json(each["manifest"])}) for each in entries
    ]
