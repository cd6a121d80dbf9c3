"""Has a shortened Trainer run go on after an evaluation and a save, as the real one would.

Some bugs show only in the step that follows one, or in a second save.
"""

from __future__ import annotations

import math
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import note

#: By the flag of ``TrainerControl`` that asks for it.
_WORDS = {"should_evaluate": "evaluates", "should_save": "saves"}
_due: set[str] = set()


def learn(settings: dict[str, Any], steps: int) -> None:
    """``settings`` are those of TrainingArguments, before they are cut to ``steps``."""
    real = settings["max_steps"] if settings["max_steps"] > 0 else math.inf
    has_epochs = real < math.inf or (settings["num_train_epochs"] or 0) > 1
    evaluation = settings.get("evaluation_strategy") or settings.get("eval_strategy")
    schedules = {
        "should_evaluate": (evaluation, settings["eval_steps"] or settings["logging_steps"]),
        "should_save": (settings["save_strategy"], settings["save_steps"]),
    }
    for flag, (strategy, interval) in schedules.items() if real > steps else ():
        if (strategy == "steps" and 0 < interval < real) or (strategy == "epoch" and has_epochs):
            _due.add(flag)


def install(plan: Plan) -> None:
    @patching.wrap("pause-midway")
    def on_step_end(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        control = wrapped(*args, **kwargs)
        state = args[1] if args[1:] else kwargs["state"]
        if state.global_step == plan.steps - 1 and not plan.checkpoint:
            for flag in sorted(each for each in _due if not getattr(control, each)):
                setattr(control, flag, True)
                note(f"Trainer also {_WORDS[flag]} before its last step")
        return control
