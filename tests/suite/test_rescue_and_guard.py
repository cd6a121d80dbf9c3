"""``verify_save`` and ``zero3 rescue``, held to the suite's scenarios and to the registries.

The truth is the suite's: a snapshot, gathered by torch alone. CI takes one scenario in three.
``TEST_ALL=1`` takes every stage of every scenario, every peft method and every architecture.
"""

import os
import re
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO

import pytest

from pytest_zero3 import (
    WeightsError,
    assert_same_weights,
    check_weights,
    count_parameters,
    snapshot,
    verify_save,
)
from pytest_zero3.cli import main
from pytest_zero3.known_bugs import Where
from pytest_zero3.suite import bugs, invariants
from pytest_zero3.suite.recipes import Adapted, Pretrained
from pytest_zero3.suite.scenario import Case
from pytest_zero3.suite.sweeps import test_architectures as architectures
from pytest_zero3.suite.sweeps import test_methods as methods
from pytest_zero3.suite.sweeps.oracle import perturb, plainly
from pytest_zero3.weights.findings import KINDS

pytestmark = [
    pytest.mark.zero(world_size=2),
    pytest.mark.zero_requires("trl", "lightning"),
    pytest.mark.filterwarnings("ignore", "error::pytest_zero3.guard.GuardWarning"),
]

ALL = bool(os.environ.get("TEST_ALL"))
SAVE_TESTS = {
    "deepspeed": ["test_deepspeed_save"],
    "accelerate": ["test_accelerate_save"],
    "transformers": ["test_trainer_save"],
    "peft": ["test_adapter_save", "test_frozen_second_adapter_is_saved"],
    "trl": ["test_trl_save"],
    "lightning": ["test_lightning_save"],
}
BELOW_STAGE_3 = re.compile(r"\[(lora_)?checkpoint(_bf16)?\]|\[(save_state|fabric|trainer|bf16)\]")


def rows_of(test):
    (rows,) = [mark.args[1] for mark in test.pytestmark if mark.name == "parametrize"]
    return rows


def ends_in_files(name, stage):
    """False where a known bug crashes or hangs the scenario before there is a save to judge."""
    applying = [bug for bug in bugs.of_test(name) if bug.applies(Where(name, stage, 2, "cpu"))]
    return all(any(code in bug.failure for code in KINDS) for bug in applying if bug.strict)


def save_scenarios():
    for library, tests in SAVE_TESTS.items():
        for test in tests:
            for row in rows_of(getattr(import_module(f"pytest_zero3.suite.test_{library}"), test)):
                name = f"{test}[{row.id}]"
                others = [mark for mark in row.marks if mark.name != "zero"]
                is_any_stage = len(others) == len(row.marks)
                stages = (1, 2, 3) if is_any_stage and (ALL or BELOW_STAGE_3.search(name)) else (3,)
                if due := [stage for stage in stages if ends_in_files(name, stage)]:
                    marks = [pytest.mark.zero(stage=due), *others]
                    yield pytest.param(row.values[0], id=f"{library}-{row.id}", marks=marks)


def faults(findings):
    """Telling swapped values from other wrong ones takes whole tensors."""
    return {(each.code.replace("swapped", "wrong"), each.keys) for each in findings}


def is_sound_to_both(model, saved, truth):
    """Whether the save is whole. The guard must find the faults that gathering finds."""
    expected = [each for each in check_weights(saved, truth) if each.severity == "error"]
    if not expected:
        assert verify_save(model, saved, strict=True)
        return True
    with pytest.raises(WeightsError) as caught:
        verify_save(model, saved, strict=True)
    assert faults(caught.value.findings) == faults(expected)
    return False


def run_command(*words):
    with redirect_stdout(StringIO()) as said:
        assert main(list(map(str, words))) == 0, said.getvalue()


def rescued(case, saved, *options):
    folder = case.new_folder() / f"rank{case.world.rank}"
    run_command("rescue", saved, "-o", folder, *options)
    return folder


@pytest.mark.parametrize("scenario", list(save_scenarios())[:: 1 if ALL else 3])
def test_scenario(zero_world, request, scenario):
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    case = Case(scenario, zero_world, request.getfixturevalue)
    trained = case.run()
    truth = zero_world.full_state_dict(trained.model)
    saved = trained.save()
    zero_world.barrier()
    is_sound_to_both(trained.model, saved, truth)
    if not any(saved.rglob("*_optim_states.pt")):
        return

    folder = rescued(case, saved)
    assert_same_weights(folder, truth)
    live = invariants.outputs(trained.model, zero_world.device)
    with case.without_zero():
        loaded = invariants._like(trained.model, case.recipe.load(case, folder), zero_world.device)
    assert torch.equal(invariants.outputs(loaded, zero_world.device), live)


def sample(test, *names):
    return [row for row in rows_of(test) if ALL or row.id in names]


def checkpoint_of(case, model, **options):
    """The rank files of a model, which must pass the guard, and the truth."""
    engine, folder = case.world.initialize(model), case.new_folder()
    engine.save_checkpoint(str(folder), **options)
    assert verify_save(engine, folder, strict=True)
    return folder, snapshot(engine)


@pytest.mark.zero(stage=3)
@pytest.mark.parametrize("has_base", [True, False], ids=["whole", "without_frozen"])
@pytest.mark.parametrize(
    "scenario", sample(methods.test_method_saves, "loha", "vera", "p_tuning", "adalora", "cpt")
)
def test_every_method_is_rescued(zero_world, request, capsys, scenario, has_base):
    """It must load as the adapter that peft saves without ZeRO does."""
    case = Case(scenario, zero_world, request.getfixturevalue)
    assert isinstance(case.recipe, Adapted)
    with plainly(case):
        model, by_peft = perturb(case.model()), case.new_folder()
        assert count_parameters(model, trainable_only=True), "nothing is trainable"
        if zero_world.rank == 0:
            model.save_pretrained(str(by_peft))
        zero_world.barrier()
        expected = snapshot(load_adapter(case, by_peft))
    assert verify_save(model, by_peft, strict=True)
    saved, truth = checkpoint_of(case, model, exclude_frozen_parameters=not has_base)
    if scenario.name == "cartridge" and not has_base:  # A frozen part of its prompt is lost.
        with pytest.raises(AssertionError, match=r"expected \[3, 64\] by adapter_config"):
            rescued(case, saved, "--config", str(by_peft))
        return
    if scenario.name == "cpt" and not has_base:
        from safetensors.torch import load_file

        out = case.new_folder() / f"rank{zero_world.rank}"
        assert main(["rescue", str(saved), "-o", str(out), "--config", str(by_peft)]) == 2
        assert "rescue that with --plain, build the model as for" in capsys.readouterr().err
        change = load_file(rescued(case, saved, "--plain") / "model.safetensors")
        (again := case.model()).load_state_dict(change, strict=False)
        assert_same_weights(snapshot(again), truth)
        return
    folder = rescued(case, saved, "--config", str(by_peft))
    assert_same_weights(folder, truth)
    assert_same_weights(snapshot(load_adapter(case, folder)), expected)


def load_adapter(case, folder):
    import torch

    torch.manual_seed(1)
    return case.recipe.load(case, folder)


@pytest.mark.zero(stage=3)
@pytest.mark.parametrize(
    "scenario", sample(architectures.test_architecture_loads, "mixtral", "gemma3", "t5", "bert")
)
def test_every_architecture_is_guarded_and_rescued(zero_world, request, scenario):
    import torch

    case = Case(scenario, zero_world, request.getfixturevalue)
    assert isinstance(case.recipe, Pretrained)
    with plainly(case):
        model = architectures._plain(case)
        cls, published = case.recipe.publish(case)
        assert_same_weights(published, model)
    saved, truth = checkpoint_of(case, model)
    assert verify_save(model, published, strict=True)

    folder = rescued(case, saved, "--config", published, "--max-shard-size=20kB")
    loaded, report = architectures._from_pretrained(cls, folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert_same_weights(snapshot(loaded), truth)
    assert snapshot(loaded)._weights.ties == truth._weights.ties

    # One value of one rank's partition, in the tensor that the files are likeliest to rearrange.
    ignored = set(model._keys_to_ignore_on_save or ())
    named = [(name, each) for name, each in model.named_parameters() if name not in ignored]
    _, largest = max(named, key=lambda item: (len(item[1].ds_shape), item[1].ds_numel))
    with torch.no_grad():
        largest.ds_tensor[0] += zero_world.rank
    with pytest.raises(WeightsError, match="slice of rank 1"):
        verify_save(model, published)
