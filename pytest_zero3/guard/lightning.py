"""The guard for Lightning's ``Trainer``."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.guard.callback import GuardCallback
from pytest_zero3.guard.verify import SaveVerdict

# Lightning comes under two names, and each takes only callbacks of its own class.
_CALLBACKS = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _CALLBACKS:
    libraries.require("LightningGuard", "lightning")


class LightningGuard(GuardCallback, *_CALLBACKS):  # type: ignore[misc]
    """Verifies each ``save_checkpoint``, and so each save of a ``ModelCheckpoint``."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # No hook follows a save: on_save_checkpoint comes before anything is written.
        if getattr(trainer.save_checkpoint, "func", None) != self._save_checkpoint:
            trainer.save_checkpoint = partial(
                self._save_checkpoint, trainer, trainer.save_checkpoint
            )
        excludes = getattr(trainer.strategy, "exclude_frozen_parameters", False)
        self._policy = replace(self._policy, exclude_frozen_parameters=excludes)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        __tracebackhide__ = True
        self._name_known_bugs(trainer.strategy.model, trainer, trainer.is_global_zero)
        if self._trial_save:
            self._try_saving(trainer.default_root_dir, partial(self._save_for_trial, trainer))

    def _save_checkpoint(
        self, trainer: Any, save: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        __tracebackhide__ = True
        save(filepath, *args, **kwargs)
        self._enforce(self._verdict(trainer, filepath), Path(filepath))

    def _save_for_trial(self, trainer: Any, folder: Path) -> SaveVerdict:
        if "://" in trainer.default_root_dir:
            return self._verdict(trainer, trainer.default_root_dir)
        type(trainer).save_checkpoint(trainer, folder / "trial.ckpt")
        return self._verdict(trainer, folder / "trial.ckpt")

    def _verdict(self, trainer: Any, filepath: Any) -> SaveVerdict:
        writer = type(trainer.strategy.checkpoint_io).__name__
        is_deepspeed = hasattr(trainer.strategy.model, "zero_optimization_stage")
        if "://" in str(filepath):
            return SaveVerdict(doubts=["it is not on a local disk"])
        if not is_deepspeed and writer != "TorchCheckpointIO":
            return SaveVerdict(doubts=[f"{writer} may write it later, or in another format"])
        model, engine = trainer.lightning_module, trainer.strategy.model
        return self._judge(model, engine, Path(filepath), "checkpoint")
