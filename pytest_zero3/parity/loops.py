"""Each framework's training loop, as its users write it. A loop returns what it trained."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.frameworks import accelerate, deepspeed, lightning, transformers
from pytest_zero3.parity.training import Training
from pytest_zero3.settings import FOLDER_VARIABLE

Loop = Callable[[Training], Any]


def _engine(training: Training) -> Any:
    model = training.model()
    optimizer, scheduler = training.optimizer(model)
    engine = deepspeed.initialize(model, optimizer, copy.deepcopy(training.config), scheduler)
    for batch in training.micro_batches():
        engine.backward(training.loss(engine, batch))
        engine.step()
    return engine


def _accelerate(training: Training) -> Any:
    libraries.require("through='accelerate'", "accelerate>=1.0.1")
    # By default accelerate would step a scheduler once for each rank.
    options = {
        "gradient_accumulation_steps": training.accumulation,
        "step_scheduler_with_optimizer": False,
    }
    accelerator = accelerate.accelerator(copy.deepcopy(training.config), options)
    model = training.model()
    engine, optimizer, scheduler = accelerator.prepare(model, *training.optimizer(model))
    for batch in training.micro_batches():
        with accelerator.accumulate(engine):
            accelerator.backward(training.loss(engine, batch))
            optimizer.step()
            if scheduler and accelerator.sync_gradients:
                scheduler.step()
            optimizer.zero_grad()
    return engine


def _trainer(training: Training, *, counts_tokens: bool = False) -> Any:
    """Most language models divide their loss by the tokens of a step, which Trainer counts."""
    libraries.require("through='trainer'", "transformers", "accelerate")
    from transformers import Trainer

    model, batches = training.model(), training.micro_batches()
    optimizer, scheduler = training.optimizer(model)

    class OnOurBatches(Trainer):  # type: ignore[misc]
        def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
            self.optimizer = optimizer
            return optimizer

        def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
            self.lr_scheduler = scheduler or super().create_scheduler(*args, **kwargs)
            return self.lr_scheduler

        def compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
            is_counted = counts_tokens and kwargs.get("num_items_in_batch") is not None
            return training.loss(model, next(batches)) / (
                training.accumulation if is_counted else 1
            )

    options = {
        "max_steps": training.steps,
        "max_grad_norm": training.config["gradient_clipping"],
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "remove_unused_columns": False,
    }
    output = Path(os.environ[FOLDER_VARIABLE], "parity")
    args = transformers.training_args(None, copy.deepcopy(training.config), output, options)
    # The rows only pace the loop: the loss makes its own batch.
    rows = training.steps * training.accumulation * args.train_batch_size * args.world_size
    row = {"labels": [0, 0]} if counts_tokens else {"row": 0}
    trainer = OnOurBatches(model, args, train_dataset=[row] * rows)
    trainer.model_accepts_loss_kwargs = counts_tokens
    trainer.train()
    return trainer.model_wrapped


def _fabric(training: Training) -> Any:
    libraries.require("through='fabric'", "lightning")
    # With Fabric the loop accumulates, and the strategy is not told.
    config = copy.deepcopy(training.config) | {"gradient_accumulation_steps": 1}
    fabric = lightning.fabric(config, training.device.type, {})
    model = training.model()
    optimizer, scheduler = training.optimizer(model)
    wrapped, optimizer = fabric.setup(model, optimizer)
    for batch in training.micro_batches():
        fabric.backward(training.loss(wrapped, batch) / training.accumulation)
        if batch.micro_step == training.accumulation - 1:
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
    return wrapped


LOOPS: dict[str, Loop] = {
    "engine": _engine,
    "accelerate": _accelerate,
    "trainer": _trainer,
    "trainer_tokens": partial(_trainer, counts_tokens=True),
    "fabric": _fabric,
}
