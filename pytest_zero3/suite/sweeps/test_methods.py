"""Every peft method: created, trained, saved, loaded and merged under ZeRO."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from pytest_zero3 import assert_same_weights, snapshot
from pytest_zero3.suite.recipes import Adapted, Pretrained
from pytest_zero3.suite.scenario import Case, Scenario, scenarios
from pytest_zero3.suite.sweeps.oracle import assert_moved, perturb, plainly, seed, with_gradients
from pytest_zero3.suite.sweeps.registries import method_config, methods

pytestmark = [pytest.mark.peft, pytest.mark.filterwarnings("ignore")]

#: Square projections of a width that every method's blocks divide.
BASE = Pretrained("llama", hidden_size=32, head_dim=16, num_key_value_heads=2, use_cache=False)


class Method(Adapted):
    def peft_config(self) -> Any:
        return method_config(self.kind)


def create(case: Case) -> Any:
    case.partition_on_load(True)
    return case.model()


ALL = scenarios(*(Scenario(name.lower(), Method(name, BASE), create) for name in methods()))


def _rows(model: Any) -> list[dict[str, Any]]:
    """Every row is the same, so that each batch reaches the same parameters."""
    import torch

    ids = torch.arange(4, 11)
    config = model.peft_config["default"]
    has_tasks = hasattr(config, "n_tasks") or hasattr(config, "num_tasks")
    row = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    return [row | ({"task_ids": torch.tensor(0)} if has_tasks else {})] * 64


def _backward(model: Any) -> Any:
    batch = {name: value[None].to(model.device) for name, value in _rows(model)[0].items()}
    model.train()(**batch).loss.backward()
    return model


def _train(case: Case) -> tuple[Any, Any]:
    """Returns the trainer, and the weights that it started from."""
    from transformers import Trainer

    options = {"save_strategy": "no", "remove_unused_columns": False}
    args = case.world.training_args(config=case.config, **options)
    model = case.model()
    before = snapshot(model)
    trainer = Trainer(model, args, train_dataset=_rows(model))
    trainer.train()
    return trainer, before


def _publish(case: Case) -> Path:
    """An adapter that was saved without ZeRO, with every weight off its initial value."""
    model, folder = perturb(case.model()), case.new_folder()
    if case.world.rank == 0:
        model.save_pretrained(str(folder))
    case.world.barrier()
    assert_same_weights(folder, model)
    return folder


@ALL
def test_method_is_created(case: Case) -> None:
    with plainly(case):
        seed(0)
        expected = snapshot(case.model())
    seed(0)
    assert_same_weights(snapshot(case.run()), expected)


@ALL
def test_method_trains(case: Case) -> None:
    with plainly(case):
        reached = with_gradients(_backward(case.model().to(case.world.device)))
        assert reached, "no parameter gets a gradient"
    trainer, before = _train(case)
    assert_moved(reached, before, snapshot(trainer.model))


@ALL
def test_method_saves(case: Case) -> None:
    with plainly(case):
        _backward(case.model().to(case.world.device))
        case.recipe.load(case, _publish(case))
    trainer, _ = _train(case)
    truth, folder = snapshot(trainer.model), case.new_folder()
    trainer.save_model(str(folder))
    case.world.barrier()
    assert_same_weights(folder, truth)


@ALL
def test_method_loads(case: Case) -> None:
    with plainly(case):
        folder = _publish(case)
        seed(0)
        expected = snapshot(case.recipe.load(case, folder))
    case.partition_on_load(True)
    seed(0)
    assert_same_weights(snapshot(case.recipe.load(case, folder)), expected)


@ALL
def test_method_merges(case: Case) -> None:
    """Under ZeRO-3 a merge is made inside ``GatheredParameters``, as trl makes it."""
    import deepspeed

    with plainly(case):
        whole, plain = perturb(case.model()), case.model()
        plain.load_state_dict(whole.state_dict())
        plain.to(case.world.device).merge_adapter()
        _backward(whole.to(case.world.device)).zero_grad()
    engine = case.world.initialize(whole)
    with deepspeed.zero.GatheredParameters(list(whole.parameters()), modifier_rank=0):
        engine.module.merge_adapter()
    assert_same_weights(snapshot(engine), snapshot(plain))
