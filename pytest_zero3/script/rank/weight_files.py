"""Stands in for the files of weights that a script reads by itself, for ``load_state_dict``."""

from __future__ import annotations

import os
import sys
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.frames import source_of
from pytest_zero3.script.rank.journal import (
    called_by_script,
    note,
    reached,
    script_handlers,
    script_line,
    take_first,
)
from pytest_zero3.weights import partitions

#: How many lines after it has read a file a script may load that into a module.
_NEAR = 12

#: The keys of each file of weights that a script was given. A missing one has none.
given: set[frozenset[str]] = set()


class _Unknown(dict[str, Any]):
    """The weights may lie under any key, such as ``state_dict`` or ``model``."""

    def __missing__(self, key: str) -> _Unknown:
        return _Unknown()


def _is_for_a_module() -> bool:
    """Whether the script goes on to load it, and has no way of its own to do without it."""
    file, number = script_line() or ("", 0)
    following = "".join(source_of(file).splitlines()[number - 1 :][:_NEAR])
    return "load_state_dict(" in following and not script_handlers()


def _is_posters(path: object) -> bool:
    """After a step, or in a folder that is here, it may be one that a save should have written."""
    if not isinstance(path, str | os.PathLike) or os.path.exists(path) or "stepped" in reached:
        return False
    folder = os.path.dirname(os.path.abspath(path))
    return folder == os.getcwd() or not os.path.exists(folder)


def _read(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("f", kwargs.get("filename"))
    if not (_is_posters(path) and called_by_script() and _is_for_a_module()):
        return wrapped(*args, **kwargs)
    note(f"{path} does not exist, and is taken to hold whole weights")
    given.add(frozenset())
    return _Unknown()


def _load_state(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """The real file was saved from this class, so it has its keys, at their full shapes."""
    state, args = take_first(args, kwargs, "state_dict")
    if given and called_by_script() and frozenset(state) in given:
        own = model.state_dict(keep_vars=True)
        if own.keys().isdisjoint(state):
            note(f"random weights for {type(model).__name__} stand in for those in its file")
            state = {key: _random_like(tensor) for key, tensor in own.items()}
    return wrapped(state, *args, **kwargs)


def _random_like(tensor: Any) -> Any:
    """The same on every rank."""
    torch, shape = sys.modules["torch"], partitions.whole_shape(tensor)
    if not (tensor.is_floating_point() and isinstance(tensor, torch.nn.Parameter)):
        return tensor
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * 0.02


def install() -> None:
    patching.wrap("stand-in-weights")(_read)
    patching.wrap("stand-in-state")(_load_state)
