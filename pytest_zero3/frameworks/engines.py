"""Proof that a test ran under the ZeRO stage and world size in its id."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_zero3 import patching
from pytest_zero3.weights import partitions


class EngineFacts(NamedTuple):
    stage: int
    size: int
    #: Whether some parameter is a placeholder between steps.
    partitioned: bool


_built: list[EngineFacts] = []
_listeners: list[Callable[[Any], None]] = []


def inspect(engine: Any) -> EngineFacts:
    partitioned = any(map(partitions.is_released_between_steps, engine.module.parameters()))
    return EngineFacts(int(engine.zero_optimization_stage()), engine.world_size, partitioned)


def engine_of(wrapped: object) -> Any:
    """The DeepSpeed engine that this is, or that Fabric has wrapped in it, or None."""
    engine = getattr(wrapped, "_forward_module", wrapped)
    return engine if hasattr(engine, "zero_optimization_stage") else None


def on_built(listener: Callable[[Any], None]) -> None:
    """From now on, call ``listener`` with each new engine, whichever framework builds it."""
    if not _listeners:
        patching.wrap("record-engines")(_record)
    _listeners.append(listener)


def _record(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> None:
    __tracebackhide__ = True
    wrapped(*args, **kwargs)
    _built.append(inspect(engine))
    for listener in _listeners:
        listener(engine)


def mismatch(engine: EngineFacts, stage: int, size: int) -> str | None:
    """Why this engine says nothing about that stage and world size, or None if it does."""
    if (engine.stage, engine.size) != (stage, size):
        return (
            f"the engine runs stage {engine.stage} on {engine.size} rank(s), not stage {stage} on "
            f"{size}; use zero_world.config(), or mark the test with @pytest.mark.zero(stage=...)"
        )
    if stage == 3 and not engine.partitioned:
        return (
            "every parameter stays whole between steps, so a broken saver would look right; "
            "lower stage3_param_persistence_threshold below the size of some parameter"
        )
    return None


def verify_any(stage: int) -> None:
    """Fail if the test built engines and none has this stage and the world's size."""
    __tracebackhide__ = True
    problems = [mismatch(engine, stage, int(os.environ["WORLD_SIZE"])) for engine in _built]
    if not _built and (state := sys.modules.get("accelerate.state")):
        kind = state.AcceleratorState._shared_state.get("distributed_type", "DEEPSPEED")
        if kind != "DEEPSPEED":
            problems = [
                f"accelerate ran as {kind.value}, without DeepSpeed; "
                "use zero_world.accelerator() or zero_world.training_args()"
            ]
    if problems and all(problems):
        raise AssertionError(f"this test passed for nothing: {problems[0]}")
