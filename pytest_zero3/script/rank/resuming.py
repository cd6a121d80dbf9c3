"""Gives a script that resumes from the poster's checkpoint one of its own, in a tiny run.

The first run trains from the start and asks for a second, which resumes from what the first saved.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import TRAINER_STATE, Plan
from pytest_zero3.script.rank.journal import change, note, reach, reached, take_first
from pytest_zero3.script.safety.ledger import Ledger

_LIGHTNINGS_OWN = ("best", "last", "hpc")


def checkpoint_for(plan: Plan, name: str, pattern: str = TRAINER_STATE) -> str | None:
    """The checkpoint to use where the script asks for this one. None means to start afresh."""
    ledger = Ledger(plan.scratch)
    is_tiny = any(ledger.owns(file.resolve()) for file in Path(name).glob(pattern))
    # Once training has begun, a missing checkpoint is one that the script failed to save.
    if is_tiny or "stepped" in reached:
        return name
    if plan.checkpoint:
        note(f"an earlier run made the checkpoint that stands in for {name}")
    else:
        note(f"training starts afresh, as no tiny run made the checkpoint in {name}")
        reach("checkpoint_wanted")
    return plan.checkpoint


def install(plan: Plan) -> None:
    @patching.wrap("resume-from-stand-in")
    def train(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        asked, args = take_first(args, kwargs, "resume_from_checkpoint")
        if asked is True:
            folder = self.args.output_dir
            found = checkpoint_for(plan, folder, f"checkpoint-*/{TRAINER_STATE}")
            asked = True if found == folder else found
        elif asked:
            asked = checkpoint_for(plan, str(asked))
        if "checkpoint_wanted" in reached and self.args.save_strategy == "no":
            change(vars(self.args), "save_strategy", "epoch")
        return wrapped(asked, *args, **kwargs)

    @patching.wrap("lightning-resume-from-stand-in")
    def fit(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if _is_absent(asked := kwargs.get("ckpt_path")) and asked not in _LIGHTNINGS_OWN:
            kwargs["ckpt_path"] = checkpoint_for(plan, str(asked))
        return wrapped(*args, **kwargs)

    @patching.wrap("state-for-load-state")
    def load_state(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        """Not from a first run, as a script that has resumed skips the steps that it has had."""
        asked, args = take_first(args, kwargs, "input_dir")
        if _is_absent(asked) and not self.project_configuration.automatic_checkpoint_naming:
            note(f"the state before training stands in for {asked}, which does not exist")
            self.save_state(asked := os.path.join(plan.scratch, "state"))
            self.wait_for_everyone()
        return wrapped(asked, *args, **kwargs)


def _is_absent(path: Any) -> bool:
    return bool(path) and not os.path.exists(path) and "stepped" not in reached
