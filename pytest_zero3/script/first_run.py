"""The run that makes a checkpoint, for a script that resumes from one that cannot be had."""

from __future__ import annotations

import json
from collections.abc import Sequence
from os.path import getmtime
from pathlib import Path

from pytest_zero3.script import ending
from pytest_zero3.script.plan import TRAINER_STATE
from pytest_zero3.script.saved import SavedWeights
from pytest_zero3.world.records import JobResult

NEVER_RESUMED = "the script was to resume, and saved no checkpoint to stand in for the poster's"


def wants_checkpoint(job: JobResult) -> bool:
    """Whether it trained from the start in place of resuming, and ran to its end."""
    is_put_off = any(event["kind"] == "checkpoint_wanted" for event in job.events())
    return is_put_off and not ending.failure_of("", job, ())


def last_checkpoint(saved: Sequence[SavedWeights]) -> Path | None:
    """Scripts also write Trainer's state beside their final model, which is no checkpoint."""
    folders = {folder for each in saved for folder in each.path.parents[:2]}
    found = [
        f for f in folders if f.name.startswith("checkpoint-") and (f / TRAINER_STATE).exists()
    ]
    of_lightning = (each for each in folders if each.suffix == ".ckpt" and each.is_dir())
    return max(found, key=step_of) if found else max(of_lightning, key=getmtime, default=None)


def step_of(checkpoint: Path) -> int:
    """0 for one of Lightning's."""
    state = checkpoint / TRAINER_STATE
    return int(json.loads(state.read_bytes())["global_step"]) if state.exists() else 0
