"""Routes through transformers' Trainer, which the transformers, peft and trl scenarios share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_zero3.suite.scenario import Case, Trained


def _rows(model: Any) -> list[dict[str, Any]]:
    import torch

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    classifies = type(base).__name__.endswith("ForSequenceClassification")
    ids = torch.randint(4, 60, (64, 7), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 2 if classifies else row} for row in ids]


def build_trainer(case: Case, init: bool = True, seed: int = 0, **arguments: Any) -> Any:
    """With ``init`` the arguments exist before the model, which then loads partitioned."""
    from transformers import Trainer

    with case.without_zero():
        model = None if init else case.model(seed)
    defaults = {"output_dir": case.new_folder(), "save_strategy": "no"}
    args = case.world.training_args(config=case.config, **defaults | arguments)
    model = case.model(seed) if model is None else model
    return Trainer(model, args, train_dataset=_rows(model), eval_dataset=_rows(model)[:6])


def finish(case: Case, trainer: Any) -> Trained:
    """Train, and offer ``save_model``."""
    trainer.train()
    folder = case.new_folder()

    def save() -> Path:
        trainer.save_model(str(folder))
        return folder

    return Trained(trainer.model, save)


def save_model(case: Case, **arguments: Any) -> Trained:
    return finish(case, build_trainer(case, **arguments))


def checkpoint(case: Case, **arguments: Any) -> Trained:
    trainer = build_trainer(case, save_strategy="steps", save_steps=2, **arguments)
    trainer.train()
    return Trained(trainer.model, lambda: Path(trainer.args.output_dir, "checkpoint-2"))


def three_steps(case: Case, folder: Path, resume: bool) -> Any:
    saving = {} if resume else {"save_strategy": "steps", "save_steps": 2, "output_dir": folder}
    trainer = build_trainer(case, True, resume, max_steps=3, **saving)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2") if resume else None)
    return trainer.model
