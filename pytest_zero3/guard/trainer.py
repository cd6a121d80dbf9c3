"""The guard for transformers' ``Trainer``, and so for trl's trainers."""

from __future__ import annotations

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from pytest_zero3.guard.callback import GuardCallback
from pytest_zero3.guard.verify import PATIENCE, SaveVerdict
from pytest_zero3.weights.partitions import is_partitioned

#: Below stage 3 a script may call ``save_model`` on rank 0 alone, so it waits only this long.
_ONE_SIDED_PATIENCE = 5.0


class TrainerGuard(GuardCallback, TrainerCallback):  # type: ignore[misc]
    """Verifies each checkpoint and each ``save_model``: ``Trainer(callbacks=[TrainerGuard()])``."""

    _trainer: Any = None
    #: Where the checkpoint that is being written goes.
    _checkpoint: Path | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attach()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        __tracebackhide__ = True
        self._attach()
        if trainer := self._trainer:
            self._name_known_bugs(trainer.model_wrapped, trainer, state.is_world_process_zero)
            if self._trial_save:
                self._try_saving(args.output_dir, self._save_as_a_checkpoint_does)

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        __tracebackhide__ = True
        path = self._checkpoint or Path(args.output_dir, f"checkpoint-{state.global_step}")
        self._checkpoint = None
        engine = getattr(self._trainer, "model_wrapped", None)
        self._enforce(self._judge(model, engine, path, "checkpoint"), path)

    def _attach(self) -> None:
        """Find the trainer among the callers, as no event names it, and none follows its export."""
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), Trainer):
            frame = frame.f_back
        if frame and (trainer := frame.f_locals["self"]) is not self._trainer:
            self._trainer = trainer
            trainer.save_model = partial(self._save_model, trainer, trainer.save_model)

    def _save_model(
        self, trainer: Any, save: Any, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        result = save(output_dir, *args, **kwargs)
        path = Path(trainer.args.output_dir if output_dir is None else output_dir)
        if kwargs.get("_internal_call") or any(args[:1]):
            self._checkpoint = path
        elif self in trainer.callback_handler.callbacks:
            is_collective = any(map(is_partitioned, trainer.model.parameters()))
            series = f"export-{trainer.state.global_step}"
            patience = PATIENCE if is_collective else _ONE_SIDED_PATIENCE
            verdict = self._judge(trainer.model, trainer.model_wrapped, path, series, patience)
            self._enforce(verdict, path)
        return result

    def _save_as_a_checkpoint_does(self, folder: Path) -> SaveVerdict:
        """Without its rotation of older checkpoints, its uploads and its changes of state."""
        trainer = self._trainer
        trainer.save_model(str(folder), _internal_call=True)
        self._checkpoint = None
        if trainer.is_deepspeed_enabled and not trainer.args.save_only_model:
            trainer._save_optimizer_and_scheduler(str(folder))
        return self._judge(trainer.model, trainer.model_wrapped, folder, "trial")
