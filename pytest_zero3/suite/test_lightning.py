"""Lightning's Fabric and Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from pytest_zero3.suite.invariants import check_resume, check_save
from pytest_zero3.suite.recipes import Plain
from pytest_zero3.suite.scenario import BF16, Case, Scenario, Trained, scenarios

pytestmark = pytest.mark.lightning

LIT, LAZY = Plain("lit"), Plain("lit", lazy=True)


def set_up(case: Case, seed: int = 0, init: bool = False) -> tuple[Any, dict[str, Any]]:
    import torch

    fabric = case.world.fabric(case.config)
    if init:
        with fabric.init_module():
            model = case.model(seed)
    else:
        model = case.model(seed)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    return fabric, dict(zip(["model", "optimizer"], fabric.setup(model, optimizer), strict=True))


def fabric_save(case: Case, init: bool = False) -> Trained:
    (fabric, state), path = set_up(case, init=init), case.new_folder() / "last.ckpt"
    case.world.train(state["model"])

    def save() -> Path:
        fabric.save(path, state)
        return path

    return Trained(state["model"].module, save)


def fit(case: Case, seed: int = 0, resume: Path | None = None, **arguments: Any) -> Any:
    import torch

    trainer = case.world.lightning_trainer(case.config, **arguments)
    batches = torch.utils.data.DataLoader(torch.zeros(64), batch_size=2)  # type: ignore[arg-type,var-annotated]
    trainer.fit(case.model(seed), batches, ckpt_path=resume)
    return trainer


def save_checkpoint(case: Case, **options: Any) -> Trained:
    trainer, path = fit(case), case.new_folder() / "last.ckpt"

    def save() -> Path:
        trainer.save_checkpoint(path, **options)
        return path

    return Trained(trainer.lightning_module, save)


def at_step_2(folder: Path) -> Any:
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint(folder, "step2", every_n_train_steps=2)


def model_checkpoint(case: Case) -> Trained:
    folder = case.new_folder()
    trainer = fit(case, callbacks=at_step_2(folder))
    return Trained(trainer.lightning_module, lambda: folder / "step2.ckpt")


def converter(case: Case) -> Trained:
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    raw, path = save_checkpoint(case), case.new_folder() / "whole.ckpt"

    def save() -> Path:
        source = raw.save()
        case.world.barrier()
        if case.world.rank == 0:
            convert_zero_checkpoint_to_fp32_state_dict(source, path)
        return path

    return Trained(raw.model, save)


@scenarios(
    Scenario("fabric", Plain(), fabric_save),
    Scenario("fabric_bf16", Plain(), fabric_save, BF16),
    Scenario("fabric_init_module", Plain(), fabric_save, options={"init": True}),
    Scenario("trainer", LIT, save_checkpoint),
    Scenario("trainer_weights_only", LIT, save_checkpoint, options={"weights_only": True}),
    Scenario("model_checkpoint", LIT, model_checkpoint),
    Scenario("configure_model", LAZY, save_checkpoint),
    Scenario("converter", Plain("lit", buffers="float"), converter),
)
def test_lightning_save(case: Case) -> None:
    check_save(case)


def fabric_three_steps(case: Case, folder: Path, resume: bool) -> Any:
    fabric, state = set_up(case, seed=resume)
    if resume:
        fabric.load(folder / "step2.ckpt", state)
    else:
        case.world.train(state["model"], 2)
        fabric.save(folder / "step2.ckpt", state)
    case.world.train(state["model"], 1)
    return state["model"]


def trainer_three_steps(case: Case, folder: Path, resume: bool) -> Any:
    if resume:
        return fit(case, 1, folder / "step2.ckpt", max_steps=3).lightning_module
    return fit(case, max_steps=3, callbacks=at_step_2(folder)).lightning_module


@scenarios(
    Scenario("fabric", Plain(), fabric_three_steps),
    Scenario("trainer", LIT, trainer_three_steps),
    Scenario("configure_model", LAZY, trainer_three_steps),
)
def test_lightning_resume(case: Case) -> None:
    check_resume(case)
