"""Cutting a config's stack of layers down to one layer of each kind."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pytest_zero3.tiny.sizes import LAYER_COUNT

_MOST_LAYERS = 4
#: Settings that list the numbers of the layers of one kind.
_NUMBERS = re.compile(r"(_layers|_indexes|_indices|_idxs|layer_ids|feature_layer)$")


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def cut_layers(
    fields: Mapping[str, Any], count: int, wanted: int | None
) -> tuple[int, dict[str, Any]]:
    """Choose among ``count`` layers. Returns how many are kept, and the lists that describe them.

    With ``wanted``, that many are kept, going round the kinds.
    """
    each = {k: v for k, v in fields.items() if _is_list(v) and len(v) == count and count > 1}
    numbered = {
        name: value
        for name, value in fields.items()
        if _is_list(value)
        and _NUMBERS.search(name)
        and all(type(item) is int and 0 <= item < count for item in value)
        and len(set(value)) == len(value)
    }
    each = {name: value for name, value in each.items() if name not in numbered}
    # A list with a value of its own for every layer says nothing of kinds.
    telling = [value for value in each.values() if len(set(map(repr, value))) <= _MOST_LAYERS]
    firsts: dict[str, int] = {}
    for layer in range(count):
        kind = [value[layer] for value in telling], [layer in value for value in numbered.values()]
        firsts.setdefault(repr(kind), layer)
    kinds = list(firsts.values())[:_MOST_LAYERS]
    size = wanted or max(LAYER_COUNT, len(kinds))
    kept = [kinds[place % len(kinds)] for place in range(size)]
    lists = {name: [value[layer] for layer in kept] for name, value in each.items()}
    for name, value in numbered.items():
        lists[name] = [place for place, layer in enumerate(kept) if layer in value]
    return size, lists
