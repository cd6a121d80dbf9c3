"""Proof that a test ran under the ZeRO stage and world size in its id."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from wrapt import register_post_import_hook


class EngineFacts(NamedTuple):
    stage: int
    size: int
    #: Whether some parameter is a placeholder between steps.
    partitioned: bool


_built: list[EngineFacts] = []


def inspect(engine: Any) -> EngineFacts:
    partitioned = any(
        hasattr(parameter, "ds_id") and parameter.ds_numel and not parameter.ds_persist
        for parameter in engine.module.parameters()
    )
    return EngineFacts(int(engine.zero_optimization_stage()), engine.world_size, partitioned)


def record(on_built: Callable[[Any], None]) -> None:
    """From now on, note every engine that this process builds, through whichever framework.

    ``on_built`` is given the model of each.
    """

    def watch(module: Any) -> None:
        original = module.DeepSpeedEngine.__init__

        @functools.wraps(original)
        def noting(self: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            original(self, *args, **kwargs)
            _built.append(inspect(self))
            on_built(self.module)

        module.DeepSpeedEngine.__init__ = noting

    register_post_import_hook(watch, "deepspeed.runtime.engine")


def mismatch(engine: EngineFacts, stage: int, size: int) -> str | None:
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
    """A test may build other engines to compare with, but one must be what its id says."""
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
