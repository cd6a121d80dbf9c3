"""Every transformers architecture: loaded, built, resized, trained and saved under ZeRO."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_zero3 import assert_full_shapes, assert_same_weights, snapshot
from pytest_zero3.suite.invariants import assert_same_distribution
from pytest_zero3.suite.recipes import Pretrained
from pytest_zero3.suite.scenario import Case, Scenario, scenarios
from pytest_zero3.suite.sweeps.oracle import assert_moved, perturb, plainly, seed, with_gradients
from pytest_zero3.suite.sweeps.registries import architectures

pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("ignore")]

_MOST_PARAMETERS = 10_000_000
_SAMPLE = 32


class Perturbed(Pretrained):
    """One layer of each kind, with every weight off its initial value."""

    def __init__(self, model_type: str, head: str) -> None:
        super().__init__(model_type)
        self.config = {"head": head}

    def original(self, case: Case, seed: int = 0) -> Any:
        model = super().original(case, seed)
        assert model.num_parameters() < _MOST_PARAMETERS, "tiny_model did not make it small"
        return perturb(model)

    def build(self, case: Case, seed: int = 0) -> Any:
        cls, folder = self.publish(case, seed)
        return case.load(lambda: _from_pretrained(cls, folder))


def _from_pretrained(cls: Any, folder: Any, **options: Any) -> Any:
    """As an auto class loads it. Some types share a model class, and differ in their configs."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    is_alias = type(config).__module__.split(".")[2] != cls.__module__.split(".")[2]
    return cls.from_pretrained(folder, **options | ({"config": config} if is_alias else {}))


def _plain(case: Case) -> Any:
    """The model as it loads without ZeRO. A few do not load all that they save."""
    assert isinstance(case.recipe, Pretrained)
    cls, folder = case.recipe.publish(case)

    def whole() -> Any:
        model, report = _from_pretrained(cls, folder, output_loading_info=True)
        assert not report["missing_keys"], "it does not load its own save"
        return model

    return case.load(whole)


def load(case: Case) -> Any:
    case.partition_on_load(True)
    return case.model()


ALL = scenarios(
    *(Scenario(kind, Perturbed(kind, head), load) for kind, head in architectures().items())
)


def _buffers(model: Any) -> dict[str, Any]:
    return {name: buffer.detach().cpu() for name, buffer in model.named_buffers()}


def _assert_partitioned(case: Case, model: Any) -> None:
    assert any(not each.numel() for each in model.parameters()) == (case.world.stage == 3)


@ALL
def test_architecture_loads(case: Case) -> None:
    with plainly(case):
        plain = _plain(case)
    model = case.run()
    _assert_partitioned(case, model)
    assert_same_weights(snapshot(model), snapshot(plain))
    if expected := _buffers(plain):  # Those that no file holds, too
        assert_same_weights(_buffers(model), expected)


@ALL
def test_architecture_from_config(case: Case) -> None:
    assert isinstance(case.recipe, Pretrained)
    with plainly(case):
        plain, again = (snapshot(Pretrained.original(case.recipe, case, n)) for n in (0, 1))
    case.partition_on_load(True)
    model = Pretrained.original(case.recipe, case)
    _assert_partitioned(case, model)
    found = snapshot(model)
    # A few random values say nothing of their distribution.
    few = {k for k in plain if plain[k].numel() < _SAMPLE and not plain[k].equal(again[k])}
    assert_same_distribution(
        *({k: each[k] for k in each if k not in few} for each in (found, plain))
    )
    assert all(found[key].isfinite().all() for key in few)


@ALL
def test_architecture_resizes(case: Case) -> None:
    def resized(model: Any) -> Any:
        size = model.config.get_text_config().vocab_size
        model.resize_token_embeddings(size + 4, mean_resizing=False)
        return model

    with plainly(case):
        before = snapshot(plain := _plain(case))
        expected = snapshot(resized(plain))
    found = snapshot(resized(case.run()))
    assert_full_shapes(found, expected)

    def old_part(state: Any) -> dict[str, Any]:  # The new rows are random.
        return {k: state[k][tuple(map(slice, before.get(k, state[k]).shape))] for k in state}

    assert_same_weights(old_part(found), old_part(expected))
    assert not [k for k in found if found[k].isfinite().all() != expected[k].isfinite().all()]


@ALL
def test_architecture_trains_and_saves(case: Case) -> None:
    """Each rank has a batch of its own, as in real training."""
    import torch

    world = case.world

    def loss(model: Any) -> Any:
        seed(world.rank)
        return world.loss(model)

    with plainly(case):
        plain = _plain(case).to(world.device).train()
        (expected := loss(plain)).backward()
        assert expected.isfinite(), "the loss is not finite"
        _save_and_reload(case, plain, plain.state_dict())

    accelerator = world.accelerator(case.config)
    model = case.run()
    before = snapshot(model)
    trainable = [each for each in model.parameters() if each.requires_grad]
    engine, _ = accelerator.prepare(model, torch.optim.AdamW(trainable, 1e-3, weight_decay=0))
    (found,) = world.train(engine, 1, loss)
    said = f"the loss under ZeRO is {found}, and without it {expected.item()}"
    torch.testing.assert_close(torch.tensor(found), expected.detach().cpu(), msg=said)
    # Without ZeRO, loading thaws the parameters that a model freezes.
    frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
    assert_moved(with_gradients(plain) - frozen, before, snapshot(model))
    _save_and_reload(case, model, accelerator.get_state_dict(engine))


def _save_and_reload(case: Case, model: Any, state: Any) -> None:
    truth, folder = case.world.full_state_dict(model), case.new_folder()
    if case.world.rank == 0:
        model.save_pretrained(folder, state_dict=state)
    case.world.barrier()
    assert_same_weights(folder, truth)
    with case.without_zero():
        reloaded = _from_pretrained(type(model), folder)
    kept = {name for name, _ in model.named_parameters()} - {*(model._keys_to_ignore_on_save or ())}
    state = reloaded.state_dict()
    assert_same_weights({name: state[name] for name in kept}, {name: truth[name] for name in kept})
