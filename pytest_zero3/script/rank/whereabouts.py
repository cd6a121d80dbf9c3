"""Tells the controller in which sort of model an exception was raised."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Collection
from typing import Any

from pytest_zero3.script.advice.crashes import FLAG_IGNORED, WITHOUT_ENGINE
from pytest_zero3.script.advice.engine_causes import IN_PREPARED
from pytest_zero3.script.rank.journal import mark
from pytest_zero3.weights import partitions

#: The models of all engines, and those that the script itself gave to accelerate's ``prepare``.
_of_engines: weakref.WeakSet[Any] = weakref.WeakSet()
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()
_loaded_with: set[str] = set()


def note_engine(engine: Any, builders: Collection[str]) -> None:
    _of_engines.add(engine.module)
    if "accelerate" in builders and "transformers" not in builders:
        _prepared.add(engine.module)


def note_loading() -> None:
    """transformers partitions a model. Its config may be of a plugin that wants no zero.Init."""
    state = sys.modules.get("accelerate.state")
    given = state.AcceleratorState._shared_state.get("deepspeed_plugins") if state else None
    plugins = given.values() if isinstance(given, dict) else filter(None, [given])
    switch = sys.modules.get("transformers.integrations.deepspeed")
    config = getattr(switch, "_hf_deepspeed_config_weak_ref", None)
    if config and any(vars(p).get("dschf") is config() and not p.zero3_init_flag for p in plugins):
        _loaded_with.add(FLAG_IGNORED)


def mark_place_of(error: Exception) -> None:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    owners = (each.f_locals.get("self") for each in frames if each.f_code.co_name == "forward")
    modules: list[Any] = [each for each in owners if hasattr(each, "parameters")]
    if {id(each) for each in _prepared}.intersection(map(id, modules)):
        mark(IN_PREPARED)
    own = {
        id(p) for each in modules[-1:] for p in each.parameters() if partitions.is_partitioned(p)
    }
    if own and own.isdisjoint(id(p) for model in _of_engines for p in model.parameters()):
        mark(WITHOUT_ENGINE, *_loaded_with)
