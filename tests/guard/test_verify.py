"""``verify_save`` in real worlds: what it catches, and that it never harms a run."""

import os
import random
import shlex
import shutil
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist

from pytest_zero3 import WeightsError, Zero3Error, assert_same_weights, snapshot, verify_save
from pytest_zero3.guard import GuardWarning, compare
from pytest_zero3.suite.modules import Mixed
from tests.suite.test_rescue_and_guard import run_command

pytestmark = [
    pytest.mark.zero(stage=3, world_size=2),
    pytest.mark.filterwarnings("error::pytest_zero3.guard.GuardWarning"),
]
BOTH_STAGES = pytest.mark.zero(stage=[2, 3])
OPTIM = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def trained(world, model=None, **config):
    torch.manual_seed(0)
    engine = world.initialize(Mixed() if model is None else model, **config)
    world.train(engine)
    return engine


def export(world, engine, folder, change=lambda state: None):
    """Only rank 0 writes, and nothing makes the others wait for it."""
    state = dict(snapshot(engine))
    change(state)
    if world.rank == 0:
        folder.mkdir(exist_ok=True)
        torch.save(state, folder / "pytorch_model.bin")
    return folder


def faults(*args, **kwargs):
    with pytest.raises(WeightsError) as caught:
        verify_save(*args, **kwargs)
    return caught.value.findings


@BOTH_STAGES
@pytest.mark.zero(world_size=3)
def test_every_single_value_counts(zero_world):
    engine = trained(zero_world, torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)))
    assert verify_save(engine, export(zero_world, engine, zero_world.tmp_path / "whole"))
    for key, tensor in snapshot(engine).items():
        for place in range(tensor.numel()):

            def nudge(state, key=key, place=place):
                state[key].view(-1).view(torch.int32)[place] += 1

            folder = export(zero_world, engine, zero_world.tmp_path / f"{key}{place}", nudge)
            assert [each.keys for each in faults(engine, folder)] == [(key,)]


def test_a_cast_is_allowed_for_and_an_overflow_is_not(zero_world):
    def cast(state):
        state.update({k: v.half() for k, v in state.items() if v.is_floating_point()})

    engine = trained(zero_world)
    assert verify_save(engine, export(zero_world, engine, zero_world.tmp_path / "a", cast))
    engine.module.frozen.weight.ds_tensor[0] = 1e6
    (found,) = faults(engine, export(zero_world, engine, zero_world.tmp_path / "b", cast))
    assert found.keys == ("frozen.weight",)


@BOTH_STAGES
def test_rank_files_are_held_to_the_step_that_the_model_is_at(zero_world):
    engine, folder = trained(zero_world, bf16={"enabled": True}), zero_world.tmp_path
    engine.save_checkpoint(str(folder), "old")
    zero_world.train(engine)
    assert {each.code for each in faults(engine, folder)} <= {"stale-values", "wrong-values"}
    engine.save_checkpoint(str(folder), "new")
    assert verify_save(engine, folder)

    zero_world.barrier()
    if zero_world.rank == 0:
        name = f"bf16_{OPTIM.format(1)}"
        shutil.copy(folder / "old" / name, folder / "new" / name)
    assert all(each.code.endswith(("slice", "values")) for each in faults(engine, folder))
    if zero_world.rank == 0:
        (folder / "new" / name).unlink()
    (found,) = faults(engine, folder)
    assert (found.code, os.path.basename(found.path)) == ("missing-file", OPTIM.format(1))


@BOTH_STAGES
def test_frozen_parameters_may_be_left_out_only_on_request(zero_world):
    engine, folder = trained(zero_world), zero_world.tmp_path
    engine.save_checkpoint(str(folder), exclude_frozen_parameters=True)
    assert [each.keys for each in faults(engine, folder)] == [("frozen.weight", "frozen.bias")]
    assert verify_save(engine, folder, exclude_frozen_parameters=True)


@BOTH_STAGES
@pytest.mark.zero(world_size=3)
def test_nodes_that_share_no_disk(zero_world, tmp_path, monkeypatch):
    """Each rank has a folder of its own for a working directory, and so for a relative path."""
    monkeypatch.chdir(tmp_path)
    engine = trained(zero_world, bf16={"enabled": True})
    folder = export(zero_world, engine, type(tmp_path)("model"))
    assert folder.exists() == (zero_world.rank == 0)
    assert verify_save(engine, folder)

    def lose_the_end(state):
        state["block.0.weight"].view(-1)[-1] = 0

    (found,) = faults(engine, export(zero_world, engine, folder, lose_the_end))
    assert found.keys == ("block.0.weight",)
    assert ("slice of rank 2 of 3" in found.message) == (zero_world.stage == 3)

    os.makedirs("run/global_step2")
    engine.save_checkpoint("run")
    assert sum("_optim_" in name for name in os.listdir("run/global_step2")) == 1
    assert verify_save(engine, "run")
    if zero_world.rank == 2:
        os.truncate(f"run/global_step2/bf16_{OPTIM.format(2)}", 1000)
    assert [each.code for each in faults(engine, "run")] == ["damaged-file"]


def test_a_buffer_may_be_any_one_ranks(zero_world):
    engine = trained(zero_world)
    engine.module.scale += zero_world.rank
    assert verify_save(engine, export(zero_world, engine, zero_world.tmp_path / "a"))
    other = export(zero_world, engine, zero_world.tmp_path / "b", lambda s: s["scale"].add_(5))
    assert [each.keys for each in faults(engine, other)] == [("scale",)]


def test_an_earlier_save_of_the_other_kind_in_the_folder_is_no_fault(zero_world):
    engine, folder = trained(zero_world), zero_world.tmp_path
    engine.save_checkpoint(str(folder))
    assert verify_save(engine, folder)
    zero_world.train(engine)
    assert verify_save(engine, export(zero_world, engine, folder))
    zero_world.train(engine)
    engine.save_checkpoint(str(folder))
    assert verify_save(engine, folder)
    zero_world.train(engine)
    assert faults(engine, folder), "nothing was saved since the last step"


def test_a_bad_save_gives_the_cause_the_fix_and_a_command_that_works(zero_world):
    engine, folder = trained(zero_world), zero_world.tmp_path / "run"
    assert [each.code for each in faults(engine, folder)] == ["nothing-saved"]
    engine.save_checkpoint(str(folder))
    if zero_world.rank == 0:
        torch.save(engine.module.state_dict(), folder / "pytorch_model.bin")
    with pytest.warns(GuardWarning, match=r"(?s)empty-tensors.*cause: .*fix: ") as caught:
        assert verify_save(engine, folder, warn=True) is False
    command, truth = shlex.split(str(caught[0].message).splitlines()[-1]), snapshot(engine)
    if zero_world.rank == 1:
        run_command(*command[1:])
        assert_same_weights(command[-1], truth)


def test_it_gathers_nothing_and_changes_nothing(zero_world, tiny_model, monkeypatch):
    engine, folder = trained(zero_world, tiny_model("big_bird")), zero_world.tmp_path
    before = snapshot(engine)
    engine.save_checkpoint(str(folder))
    if zero_world.rank == 0:
        engine.module.save_pretrained(folder, state_dict=dict(before))

    def states():
        return random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist()

    def draw(*args, real=compare.same_bits):
        random.random(), numpy.random.rand(), torch.rand(1)
        return real(*args)

    monkeypatch.setattr(compare, "same_bits", draw)
    start = states(), dist.group.WORLD._get_sequence_number_for_group()
    assert verify_save(engine, folder)
    assert (states(), dist.group.WORLD._get_sequence_number_for_group()) == start
    assert not any(each.numel() for each in engine.parameters())
    assert_same_weights(snapshot(engine), before)


OWN_CODE = [
    "verify.Live",
    "verify.contents_of",
    "verify._agree",
    "compare.stretches",
    "tags.assemble",
]


def test_a_fault_of_its_own_on_one_rank_ends_and_hangs_nothing(zero_world):
    engine, folder = trained(zero_world), zero_world.tmp_path
    engine.save_checkpoint(str(folder))
    export(zero_world, engine, folder)
    for target, rank in [(each, rank) for each in OWN_CODE for rank in (0, 1)]:
        if (target, rank) == ("verify._agree", 1):  # Only rank 0 decides.
            continue
        with pytest.MonkeyPatch.context() as patch:
            if zero_world.rank == rank:
                patch.setattr(f"pytest_zero3.guard.{target}", lambda *_: 1 / 0)
            with pytest.warns(GuardWarning, match="not verified: .*ZeroDivisionError"):
                assert verify_save(engine, folder) is False
            with pytest.raises(Zero3Error, match="not verified"):
                verify_save(engine, folder, strict=True)
    assert verify_save(engine, folder)


@BOTH_STAGES
def test_a_call_on_rank_0_alone_does_not_hang_it_or_the_next(zero_world):
    engine, folder = trained(zero_world), zero_world.tmp_path
    export(zero_world, engine, folder / "a")
    if zero_world.rank == 0:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # Below stage 3 it has every weight, and needs nobody.
            assert verify_save(engine, folder / "a", timeout=0.2) == (zero_world.stage == 2)
        assert all("make the call on every rank" in str(each.message) for each in caught)
    zero_world.train(engine)
    assert verify_save(engine, export(zero_world, engine, folder / "b"))
