"""A saved model under the keys, and in the layout, that it has once it is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.loading.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor


def as_loaded(
    saved: Weights, architecture: Architecture, known: Mapping[str, object]
) -> tuple[Weights, dict[str, tuple[str, ...]]]:
    """Convert the saved weights towards a model with the ``known`` keys. Values stay lazy.

    Also returns, for each key that was converted, the saved keys behind it. A key that the model
    has under its saved name stays as it is, and so does one that only lacks or has a prefix.
    """
    renaming = architecture.renaming
    routes = renaming.routes(saved, known)
    converts = any(not route.is_plain and route.target in known for route in routes)
    specs: dict[str, Spec] = {}
    homes: dict[str, int] = {}
    for number, route in enumerate(routes):
        is_due = converts and route.target in known and route.target not in specs
        if made := renaming.specs(route, saved.specs) if is_due else None:
            specs.update(made)
            homes.update(dict.fromkeys(made, number))
        else:
            specs.update({key: saved.specs[key] for key in route.sources})

    @lru_cache(maxsize=1)
    def converted(number: int) -> dict[str, Tensor]:
        return renaming.convert(routes[number], saved.load)

    # Only safetensors may leave a tied name out, as no other format is made to.
    sources = {key: key for key in specs}
    if saved.format.endswith("safetensors"):
        for key, names in architecture.ties.items():
            holder = next((name for name in names if name in specs), None)
            if holder and key not in specs and key in known:
                sources[key] = holder

    def load(key: str) -> Tensor:
        key = sources[key]
        return converted(homes[key])[key] if key in homes else saved.load(key)

    view = replace(
        saved,
        specs={key: specs[source] for key, source in sources.items()},
        load=load,
        pieces=lambda key: (
            saved.pieces(sources[key]) if saved.pieces and sources[key] not in homes else None
        ),
        ties={} if converts else saved.ties,
    )
    return view, {key: tuple(routes[number].sources) for key, number in homes.items()}
