"""Tells the controller how far ZeRO has got, and what the script does with placeholders."""

from __future__ import annotations

import json
import sys
from functools import cache
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.frameworks import engines
from pytest_zero3.script.advice.crashes import LIGHTNING_INIT, MERGE_FIX
from pytest_zero3.script.advice.engine_causes import EVALUATED_FIRST
from pytest_zero3.script.advice.known import FROZEN, UNOPTIMIZED
from pytest_zero3.script.advice.set_up_causes import PARTITIONED_BELOW_3
from pytest_zero3.script.rank import whereabouts
from pytest_zero3.script.rank.journal import (
    called_by_script,
    called_straight_by_script,
    callers,
    init_traits,
    mark,
    note,
    reach,
    report,
    script_line,
    tell,
)
from pytest_zero3.script.rank.live import Models, describe_traits
from pytest_zero3.weights import partitions
from pytest_zero3.weights.findings import finding


@cache
def _look(line: tuple[str, int] | None, counted: bool) -> None:
    tell({"kind": "looked", "counted": counted, "line": line})


def is_placeholder(tensor: Any) -> bool:
    return partitions.is_partitioned(tensor) and tuple(tensor.shape) != partitions.whole_shape(
        tensor
    )


def install(models: Models) -> None:
    @engines.on_built
    def announce(engine: Any) -> None:
        models.add_engine(engine)
        describe_traits(engine.module)
        if partitions.unoptimized(engine):
            mark(UNOPTIMIZED)
        if not all(each.requires_grad for each in engine.module.parameters()):
            mark(FROZEN)
        if any(frame.f_code.co_name == "evaluation_loop" for _, frame in callers()):
            mark(EVALUATED_FIRST)
        builders = {package for package, _ in callers()}
        whereabouts.note_engine(engine, builders)
        stage, size, partitioned = engines.inspect(engine)
        if partitioned and stage < 3:
            mark(PARTITIONED_BELOW_3)
        tell(
            {
                "kind": "engine",
                "stage": stage,
                "size": size,
                "partitioned": partitioned,
                "config": json.loads(json.dumps(engine.config, default=str)),
                "builders": sorted(builders),
            }
        )

    @patching.wrap("watch-denoisers")
    @patching.wrap("watch-loads")
    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        loaded = wrapped(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        models.add(model)
        describe_traits(model)
        return loaded

    @patching.wrap("watch-start")
    def start(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if wrapped.__name__ == "__init__" or self.enabled:
            reach("started")
        if wrapped.__name__ == "__enter__" and self.enabled:
            reach("partitioning")
            package = next(callers("contextlib", "deepspeed"))[0]
            if package == "transformers":
                whereabouts.note_loading()
            init_traits[:] = [LIGHTNING_INIT] if "lightning" in package else []
        return wrapped(*args, **kwargs)

    @patching.wrap("watch-steps")
    def step(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        reach("stepped")
        result = wrapped(*args, **kwargs)
        models.steps += 1
        tell({"kind": "step_ended"})
        models.has_stepped = models.has_stepped or self.global_steps > 0
        return result

    @patching.wrap("watch-looks")
    def look(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if hasattr(self, "_modules") and called_straight_by_script(__name__):
            if wrapped.__name__ == "state_dict":
                models.add_asked(self)
            tensors = (each for module in self.modules() for each in module._parameters.values())
            if any(map(is_placeholder, tensors)):
                _look(script_line(), False)
        return wrapped(*args, **kwargs)

    patching.edit("watch-counts")(_watch_counts)
    patching.wrap("watch-merges")(_watch_merge)
    patching.wrap("watch-uncompiled")(_keep_eager)


def _keep_eager(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The libraries compile functions of their own on import, and those touch no model."""
    torch, given = sys.modules["torch"], args[0] if args else kwargs.get("model")
    if isinstance(getattr(given, "__self__", given), torch.nn.Module) or called_by_script():
        torch.compiler.set_stance("force_eager")
        note("torch.compile wraps what it is given, but that runs eagerly")
    return wrapped(*args, **kwargs)


def _watch_counts(module: Any, _: list[str]) -> None:
    native = module.Parameter.numel

    def numel(self: Any) -> Any:
        count = native(self)
        if type(count) is int and not count and called_by_script() and is_placeholder(self):
            _look(script_line(), True)
        return count

    module.Parameter.numel = module.Parameter.nelement = numel


def _watch_merge(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Adding an adapter to a placeholder raises nothing if the adapter's are placeholders too."""
    adapters = wrapped(*args, **kwargs)
    layer = args[0] if args else kwargs["module"]
    if adapters and is_placeholder(getattr(layer.get_base_layer(), "weight", None)):
        _merge_blindly(script_line())
    return adapters


@cache
def _merge_blindly(line: tuple[str, int] | None) -> None:
    """It is reported once for each line."""
    lost = finding(
        "stale-values",
        "the adapter was merged into placeholders, so the weights do not get it",
        cause="peft adds the adapter to each base weight, which under ZeRO-3 is an empty tensor",
        fix=MERGE_FIX,
    )
    report("merged", "an adapter", 0, [lost])
