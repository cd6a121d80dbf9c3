"""Each helper, in real worlds, at the stage and size that were asked for."""

import pytest

from pytest_zero3 import Zero3Error, assert_same_weights
from pytest_zero3.frameworks import engines

stage_3 = pytest.mark.zero(stage=3)


def linear():
    import torch

    return torch.nn.Linear(7, 5)


def adamw(model, lr=0.01):
    import torch

    return torch.optim.AdamW(model.parameters(), lr=lr)


def assert_runs_as_asked(engine, world):
    assert engine.zero_optimization_stage() == world.stage
    assert (engine.world_size, engine.global_rank) == (world.size, world.rank)
    assert engine.global_steps == 2
    assert {p.numel() == 0 for p in engine.module.parameters()} == {world.stage == 3}


def test_deepspeed(zero_world):
    engine = zero_world.initialize(linear(), gradient_accumulation_steps=3)
    assert len(zero_world.train(engine, steps=2)) == 6
    assert_runs_as_asked(engine, zero_world)


@pytest.mark.zero(stage=[0, 1])
def test_low_stages(zero_world):
    test_deepspeed(zero_world)


@pytest.mark.zero_requires("accelerate")
def test_accelerate(zero_world):
    accelerator, model = zero_world.accelerator(mixed_precision="bf16"), linear()
    engine, _ = accelerator.prepare(model, adamw(model))
    zero_world.train(engine)
    assert_runs_as_asked(engine, zero_world)
    assert accelerator.process_index == zero_world.rank
    assert engine.bfloat16_enabled()


def test_transformers(zero_world, tiny_model):
    from transformers import Trainer

    rows = [dict.fromkeys(["input_ids", "labels"], (4, 5, 6))] * 32
    arguments = zero_world.training_args(per_device_train_batch_size=3, save_strategy="no")
    trainer = Trainer(tiny_model("gpt2"), arguments, train_dataset=rows)
    trainer.train()
    assert_runs_as_asked(trainer.model_wrapped, zero_world)
    assert trainer.model_wrapped.train_micro_batch_size_per_gpu() == 3


@pytest.mark.zero_requires("trl")
def test_trl(zero_world, tiny_model, tiny_tokenizer):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    trainer = SFTTrainer(
        tiny_model("llama"),
        zero_world.training_args(SFTConfig, save_strategy="no"),
        train_dataset=Dataset.from_dict({"text": ["some text"] * 16}),
        processing_class=tiny_tokenizer,
    )
    trainer.train()
    assert_runs_as_asked(trainer.model_wrapped, zero_world)


@pytest.mark.zero_requires("lightning")
def test_fabric(zero_world):
    fabric, model = zero_world.fabric(), linear()
    wrapped, _ = fabric.setup(model, adamw(model))
    zero_world.train(wrapped)
    assert_runs_as_asked(fabric.strategy.model, zero_world)
    assert (fabric.global_rank, fabric.world_size) == (zero_world.rank, zero_world.size)


@pytest.mark.zero_requires("lightning")
def test_lightning_trainer(zero_world):
    import torch
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Model(BoringModel):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = zero_world.lightning_trainer()
    trainer.fit(Model())
    assert_runs_as_asked(trainer.strategy.model, zero_world)
    assert (trainer.global_rank, trainer.world_size) == (zero_world.rank, zero_world.size)


def test_full_state_dict_is_what_plain_torch_computes(zero_world):
    import copy

    import torch

    model = linear().to(zero_world.device)
    twin, batch = copy.deepcopy(model), torch.ones(2, 7, device=zero_world.device)
    engine = zero_world.initialize(
        model, torch.optim.SGD(model.parameters(), lr=0.5), gradient_clipping=0
    )
    zero_world.train(engine, 1, loss=lambda engine: engine(batch).mean())
    twin(batch).mean().backward()
    torch.optim.SGD(twin.parameters(), lr=0.5).step()
    assert_same_weights(zero_world.full_state_dict(engine), twin.state_dict(), atol=1e-6)


@stage_3
def test_an_engine_that_partitions_nothing_is_refused(zero_world):
    with pytest.raises(AssertionError, match="every parameter stays whole"):
        zero_world.initialize(linear(), stage3_param_persistence_threshold=10**6)
    zero_world.initialize(linear())


@stage_3
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="no engine has the test's stage")
def test_an_engine_of_another_stage_does_not_pass(zero_world):
    zero_world.initialize(linear(), stage=2)


@stage_3
@pytest.mark.zero_requires("accelerate")
def test_accelerate_without_deepspeed_does_not_pass(zero_world):
    from accelerate import Accelerator

    Accelerator(cpu=True)
    with pytest.raises(AssertionError, match="passed for nothing: accelerate ran as MULTI_CPU"):
        engines.verify_any(zero_world.stage)
    zero_world.initialize(linear())


@stage_3
def test_training_must_move_the_weights(zero_world):
    model = linear()
    with pytest.raises(AssertionError, match="changed no weight"):
        zero_world.train(zero_world.initialize(model, adamw(model, lr=0)))


@stage_3
def test_training_needs_an_engine(zero_world):
    with pytest.raises(Zero3Error, match="needs a DeepSpeed engine, not a Linear"):
        zero_world.train(linear())
