"""DeepSpeed on its own: its savers, its checkpoints and ``zero.Init``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3 import assert_same_weights, check_weights, snapshot
from pytest_zero3.suite.invariants import check_load, check_resume, check_save
from pytest_zero3.suite.recipes import Plain, Pretrained
from pytest_zero3.suite.scenario import (
    BF16,
    OFFLOAD_OPTIMIZER,
    STAGE_3,
    Case,
    Scenario,
    Trained,
    needs,
    scenarios,
)

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

pytestmark = pytest.mark.deepspeed

MIXED = Plain()
FLOATS = Plain(buffers="float")
UNTIED = Plain(buffers="float", tied=False)
#: Biases and the frozen matrix stay whole; the rest is partitioned.
MID_THRESHOLD = {"stage3_param_persistence_threshold": 30}
OFFLOAD_BOTH = {**OFFLOAD_OPTIMIZER, "offload_param": {"device": "cpu"}}
SUB_GROUPS = {"sub_group_size": 10}


def build(case: Case, zero: bool = False, seed: int = 0) -> Any:
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=case.config, enabled=zero):
        return case.model(seed)


def trained_engine(case: Case, init: bool = False, only: str | None = None) -> Any:
    """With ``only``, the optimizer gets that module alone, and the others are not frozen."""
    import torch

    model = build(case, init)
    optimizer = torch.optim.AdamW(model.get_submodule(only).parameters()) if only else None
    engine = case.world.initialize(model, optimizer, **case.scenario.config)
    case.world.train(engine)
    return engine


def save_16bit(case: Case, init: bool = False) -> Trained:
    engine, folder = trained_engine(case, init), case.new_folder()

    def save() -> Path:
        assert engine.save_16bit_model(str(folder))
        return folder

    return Trained(engine.module, save)


def checkpoint(case: Case, only: str | None = None) -> Trained:
    engine, folder = trained_engine(case, only=only), case.new_folder()

    def save() -> Path:
        engine.save_checkpoint(str(folder))
        return folder

    return Trained(engine.module, save)


def zero_to_fp32(case: Case, only: str | None = None, **options: Any) -> Trained:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

    raw, folder = checkpoint(case, only), case.new_folder()

    def save() -> Path:
        source = raw.save()
        if case.world.rank == 0:
            convert(str(source), str(folder), **options)
        return folder

    return Trained(raw.model, save)


#: zero_to_fp32 imports this to shard its output, and deepspeed does not require it.
CONVERTS = [needs("huggingface_hub")]
ONE_PART = {"only": "block"}
SAFETENSORS = {"safe_serialization": True}


@scenarios(
    Scenario("fp32", MIXED, save_16bit),
    Scenario("bf16", MIXED, save_16bit, BF16),
    Scenario("mid_threshold", MIXED, save_16bit, MID_THRESHOLD, marks=[STAGE_3]),
    Scenario("zero_init", MIXED, save_16bit, options={"init": True}, marks=[STAGE_3]),
    Scenario("offload_optimizer", MIXED, save_16bit, OFFLOAD_OPTIMIZER),
    Scenario("offload_param", MIXED, save_16bit, OFFLOAD_BOTH, marks=[STAGE_3]),
    Scenario("recomputed_activations", Plain(recompute=True), save_16bit),
    Scenario("checkpoint_wrapper", Plain("wrapped"), save_16bit),
    Scenario("repeated_layer", Plain("repeated"), save_16bit),
    Scenario("gpt2", Pretrained("gpt2"), save_16bit, BF16, marks=[needs("transformers")]),
    Scenario("checkpoint", MIXED, checkpoint),
    Scenario("checkpoint_bf16", MIXED, checkpoint, BF16),
    Scenario("checkpoint_sub_groups", MIXED, checkpoint, SUB_GROUPS, marks=[STAGE_3]),
    Scenario("checkpoint_part_optimized", MIXED, checkpoint, options=ONE_PART),
    Scenario("to_fp32", FLOATS, zero_to_fp32, marks=CONVERTS),
    Scenario("to_fp32_from_bf16", FLOATS, zero_to_fp32, BF16 | MID_THRESHOLD, marks=CONVERTS),
    Scenario("to_fp32_integer_buffers", MIXED, zero_to_fp32, marks=CONVERTS),
    Scenario("to_fp32_part_optimized", FLOATS, zero_to_fp32, options=ONE_PART, marks=CONVERTS),
    Scenario("to_fp32_repeated_layer", Plain("repeated"), zero_to_fp32, marks=CONVERTS),
    Scenario(
        "to_fp32_sharded", UNTIED, zero_to_fp32, options={"max_shard_size": 300}, marks=CONVERTS
    ),
    Scenario("to_fp32_safetensors", UNTIED, zero_to_fp32, options=SAFETENSORS, marks=CONVERTS),
    Scenario("to_fp32_safetensors_tied", FLOATS, zero_to_fp32, options=SAFETENSORS, marks=CONVERTS),
)
def test_deepspeed_save(case: Case) -> None:
    check_save(case)


def three_steps(case: Case, folder: Path, resume: bool) -> Any:
    # The Python writer reads these. DeepSpeed's own launcher sets them, and torchrun does not.
    nodes = {"CROSS_RANK": "GROUP_RANK", "CROSS_SIZE": "GROUP_WORLD_SIZE"}
    os.environ.update({ours: os.environ[theirs] for ours, theirs in nodes.items()})
    engine = case.world.initialize(case.model(seed=resume), **case.scenario.config)
    if resume:
        engine.load_checkpoint(str(folder))
    else:
        case.world.train(engine, 2)
        engine.save_checkpoint(str(folder))
    case.world.train(engine, 1)
    return engine


PYTHON_WRITER = {"checkpoint": {"writer": {"type": "python"}}}


@scenarios(
    Scenario("fp32", MIXED, three_steps),
    Scenario("bf16", MIXED, three_steps, BF16),
    Scenario("mid_threshold", MIXED, three_steps, MID_THRESHOLD | SUB_GROUPS, marks=[STAGE_3]),
    Scenario("offload", MIXED, three_steps, OFFLOAD_BOTH),
    Scenario(
        "python_writer", MIXED, three_steps, PYTHON_WRITER, marks=[needs("deepspeed>=0.17.1")]
    ),
)
def test_deepspeed_resume(case: Case) -> None:
    check_resume(case)


def _assert_same_parameters(engine: Any, saved: Any) -> None:
    names, restored = dict(engine.module.named_parameters()), snapshot(engine.module)
    assert_same_weights(*({name: each[name] for name in names} for each in (restored, saved)))


@scenarios(Scenario("fp32", MIXED, checkpoint))
def test_weights_alone_are_restored(case: Case) -> None:
    trained = case.run()
    folder, saved = trained.save(), snapshot(trained.model)
    engine = case.world.initialize(case.model(seed=1))
    engine.load_checkpoint(str(folder), load_module_only=True)
    _assert_same_parameters(engine, saved)


@scenarios(Scenario("fp32", MIXED, trained_engine))
def test_an_earlier_tag_is_restored(case: Case) -> None:
    folder, first = str(case.world.tmp_path), case.run()
    saved = snapshot(first.module)
    first.save_checkpoint(folder, tag="earlier")
    case.world.initialize(case.model(seed=1)).save_checkpoint(folder, tag="later")
    engine = case.world.initialize(case.model(seed=2))
    engine.load_checkpoint(folder, tag="earlier", load_optimizer_states=False)
    _assert_same_parameters(engine, saved)


@STAGE_3
@scenarios(Scenario("fp32", MIXED, build), Scenario("offload", MIXED, build, OFFLOAD_BOTH))
def test_zero_init(case: Case) -> None:
    check_load(case)


@STAGE_3
@pytest.mark.parametrize("all_reduce", [False, True], ids=["all_gather", "all_reduce"])
def test_forward_sees_true_weights(zero_world: ZeroWorld, all_reduce: bool) -> None:
    import torch

    model = torch.nn.Linear(7, 5).to(zero_world.device)
    batch = torch.ones(2, 7, device=zero_world.device)
    expected = model(batch).detach()
    engine = zero_world.initialize(model, stage3_use_all_reduce_for_fetch_params=all_reduce)
    torch.testing.assert_close(engine(batch).detach(), expected)


@STAGE_3
def test_hpz_sees_loaded_weights(zero_world: ZeroWorld) -> None:
    """hpZ gathers from a second copy of each partition, which a load must renew."""
    import deepspeed
    import torch

    plain = torch.nn.Linear(7, 5).to(zero_world.device, torch.bfloat16)
    hpz: dict[str, Any] = {"zero_hpz_partition_size": zero_world.size, "bf16": {"enabled": True}}
    with deepspeed.zero.Init(config_dict_or_path=zero_world.config(**hpz)):
        model = torch.nn.Linear(7, 5)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(plain.state_dict())
    batch = plain.weight.new_ones(2, 7)
    torch.testing.assert_close(zero_world.initialize(model, **hpz)(batch), plain(batch))


@STAGE_3
@needs("deepspeed>=0.10")
def test_hpz_without_an_optimizer(zero_world: ZeroWorld) -> None:
    """A reference or a reward model gets such an engine, under the trained model's config."""
    import deepspeed
    import torch

    model = torch.nn.Linear(7, 5).to(zero_world.device, torch.bfloat16)
    wanted = model(batch := model.weight.new_ones(2, 7))
    config = zero_world.config(zero_hpz_partition_size=zero_world.size, bf16={"enabled": True})
    engine = deepspeed.initialize(model=model, config=config)[0]
    torch.testing.assert_close(engine(batch), wanted)


@STAGE_3
@needs("deepspeed>=0.14.3")
def test_hpz_with_two_models(zero_world: ZeroWorld) -> None:
    """Each ``from_pretrained`` enters zero.Init, as for a vision tower and a language model."""
    import deepspeed
    import torch

    hpz: dict[str, Any] = {"zero_hpz_partition_size": zero_world.size, "bf16": {"enabled": True}}
    model = torch.nn.Sequential()
    for sides in ((7, 5), (5, 3)):
        with deepspeed.zero.Init(config_dict_or_path=zero_world.config(**hpz)):
            layer = torch.nn.Linear(*sides)
        model.append(layer)
    batch = torch.ones(2, 7, dtype=torch.bfloat16, device=zero_world.device)
    assert zero_world.initialize(model, **hpz)(batch).shape == (2, 3)


@STAGE_3
def test_zero_init_leaves_classes_as_they_were(zero_world: ZeroWorld) -> None:
    """transformers builds its classifiers so, from a mixin that is no module."""
    import deepspeed
    import torch

    class Base(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()

    class WithHead:
        def __init__(self) -> None:
            super().__init__()
            self.head = torch.nn.Linear(7, 5)

    class Classifier(WithHead, Base):
        pass

    with deepspeed.zero.Init(config_dict_or_path=zero_world.config()):
        Classifier()
    assert list(Classifier().parameters()), "the second model has no parameters"


@STAGE_3
@pytest.mark.zero_without_shim("wait-for-gathers")
def test_gathering_several_parameters(zero_world: ZeroWorld) -> None:
    """The tiny bias arrives long before the large weight, so waiting for it alone is too soon."""
    import deepspeed
    import torch

    engine = zero_world.initialize(model := torch.nn.Linear(200_003, 5))
    truth = snapshot(engine)
    for _ in range(20):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            gathered = {name: p.detach().clone() for name, p in model.named_parameters()}
        assert_same_weights(gathered, truth)


@pytest.mark.zero(stage=[1, 2])
def test_a_few_tensors_make_a_small_file(zero_world: ZeroWorld, tmp_path: Path) -> None:
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(127, 129), torch.nn.Linear(129, 3))
    zero_world.train(zero_world.initialize(model))
    torch.save(model[1].state_dict(), tmp_path / "head.bin")
    assert [finding.code for finding in check_weights(tmp_path / "head.bin", model[1])] == []


def test_a_parameter_of_no_elements(zero_world: ZeroWorld) -> None:
    """It lies inside rank 0's partition. Only the live model tells it from a placeholder."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 31))
    model[0].register_parameter("empty", torch.nn.Parameter(torch.empty(0)))
    zero_world.train(engine := zero_world.initialize(model))
    truth = snapshot(engine)
    engine.save_16bit_model(str(zero_world.tmp_path))
    zero_world.barrier()
    assert_same_weights(zero_world.tmp_path, truth)


@STAGE_3
@pytest.mark.parametrize("threshold", [0, 30], ids=["partitioned", "kept_whole"])
def test_resume_with_a_weight_read_outside(zero_world: ZeroWorld, threshold: int) -> None:
    """The prefetch bucket holds a part of the model, as it does of any large one."""
    import torch

    from pytest_zero3.suite.modules import Reading

    def engine() -> Any:
        return zero_world.initialize(
            torch.nn.Sequential(*(Reading() for _ in range(3))),
            gradient_accumulation_steps=2,
            stage3_param_persistence_threshold=threshold,
            stage3_prefetch_bucket_size=1,
        )

    def loss(model: Any) -> Any:
        return model(torch.ones(2, 5, device=zero_world.device)).square().sum()

    zero_world.train(unbroken := engine(), 2, loss=loss)
    unbroken.save_checkpoint(folder := str(zero_world.tmp_path))
    (resumed := engine()).load_checkpoint(folder)
    for each in (unbroken, resumed):
        zero_world.train(each, 2, loss=loss)
    assert_same_weights(snapshot(resumed.module), snapshot(unbroken.module))
