"""Has a few steps on real data meet rows both with and without media, as a long run would.

Ranks fall out of step where one has an image and another has none.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.rank.journal import note

_MEDIA = ("images", "image", "pixel_values", "videos", "audios")
#: Rows are taken from this many places, spread evenly.
_SAMPLE = 512


def _has_media(data: Any, places: range) -> list[bool]:
    """Arrow's own values are read, so that no image is decoded."""
    table = data.with_format("arrow")[list(places)]
    columns = [table[name] for name in _MEDIA if name in table.column_names]
    return [any(_is_filled(each[row]) for each in columns) for row in range(len(places))]


def _is_filled(cell: Any) -> bool:
    return bool(cell.is_valid and (len(cell) if hasattr(cell, "__len__") else True))


def balanced(data: Any) -> Any:
    """Where under a third of the rows are of one kind, both kinds take turns."""
    datasets = sys.modules.get("datasets")
    if not (datasets and isinstance(data, datasets.Dataset) and {*_MEDIA} & {*data.column_names}):
        return data
    places = range(0, len(data), len(data) // _SAMPLE + 1)
    kinds: tuple[list[int], list[int]] = [], []
    for place, has_media in zip(places, _has_media(data, places), strict=True):
        kinds[has_media].append(place)
    rare, usual = sorted(kinds, key=len)
    if not rare or 2 * len(rare) >= len(usual):
        return data
    note(
        f"rows with{'' if rare is kinds[True] else 'out'} media are repeated to be half of the data"
    )
    rows = itertools.chain.from_iterable(zip(usual, itertools.cycle(rare)))
    return data.select(list(rows), keep_in_memory=True)


def install() -> None:
    @patching.wrap("mix-media")
    def get_train_dataloader(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        self.train_dataset = balanced(self.train_dataset)
        return wrapped(*args, **kwargs)
