"""Naming known bugs. The runs that show them are in examples/ and test_other_stacks.py."""

import pytest

from pytest_zero3 import known_bugs
from pytest_zero3.script.advice import known
from pytest_zero3.script.advice.situation import Situation

EMPTY = "RuntimeError: The size of tensor a (0) must match the size of tensor b (64)"


def situation(stage=3, traits=(), config=None, **versions):
    config = {"zero_optimization": {"stage": stage}, **(config or {})}
    engine = {"stage": stage, "config": config, "builders": ["transformers"]}
    return Situation(versions, stage, 2, "cpu", [engine], frozenset(traits))


def named(symptom, context, *args, **kwargs):
    matches = known.shown_by(symptom, context, situation(*args, **kwargs))
    return [(each.id, each.first_good) for each in matches]


def test_every_id_is_a_record():
    assert {
        *known.SIGNS,
        *known.SYMPTOMS,
        *known.SILENT,
        *known.MISTAKES,
    } <= known_bugs.records().keys()


@pytest.mark.parametrize(
    ("version", "stage", "expected"),
    [
        ("0.16.5", 3, [("wrapped-module-crashes-in-forward", "deepspeed 0.19.3")]),
        ("0.19.3", 3, []),
        ("0.16.5", 2, []),
    ],
)
def test_a_bug_needs_its_versions_and_its_stage(version, stage, expected):
    error = "AttributeError: 'Linear' object has no attribute 'ds_grads_remaining'"
    assert named(error, [], stage, deepspeed=version) == expected


def test_a_common_error_needs_a_sign_of_the_bug():
    assert named(EMPTY, ["layer.py merge"], peft="0.22.0") == []
    assert named(EMPTY, ["engine.py backward"], traits=["target_parameters"], peft="0.22.0") == [
        ("target-parameters-crash-in-backward", None)
    ]


def test_trl_looks_into_a_partitioned_adapter():
    error = "RuntimeError: max(): Expected reduction dim to be specified for input.numel() == 0."
    assert named(error, ["train.py main"], trl="1.21.0") == []
    assert named(error, ["trl/trainer/utils.py is_adapter_zero_initialized "], trl="1.21.0") == [
        ("adapter-test-reads-a-placeholder", None)
    ]


def test_a_scripts_own_mistake_is_not_blamed_on_a_library():
    gathers = {"zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}}
    facts = {"traits": ["modules_to_save"], "config": gathers, "peft": "0.15.0"}
    symptom = "WeightsError: error [empty-tensors]"
    assert named(symptom, ["save_pretrained"], **facts) == []
    assert named(symptom, ["save_pretrained", "save_model"], **facts) == [
        ("modules-to-save-empty", "peft 0.15.1")
    ]


@pytest.mark.parametrize(("steps", "count"), [(1, 0), (4, 1)])
def test_a_config_that_trains_wrongly_is_warned_of(steps, count):
    run = situation(2, config={"gradient_accumulation_steps": steps}, deepspeed="0.18.1")
    found = [each.id for each in known.exposed_to(run)]
    assert found == ["stage-2-keeps-the-last-micro-batch"] * count


def test_a_sign_is_a_function_that_ran_and_not_a_word_of_the_script():
    frames = [
        "train.py main model = Auto.from_config(AutoConfig.from_pretrained(name))",
        "auto_factory.py from_config return",
        "modeling_utils.py _init_weights zeros_(weight[0])",
    ]
    error = "IndexError: index 0 is out of bounds for dimension 0 with size 0"
    assert named(error, frames, transformers="5.0.0") == [
        ("from-config-skips-init", "transformers 5.3.0")
    ]
