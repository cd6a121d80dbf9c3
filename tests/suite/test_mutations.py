"""The mutation check: break an upstream saver or loader, and a shipped scenario must notice.

Each mutant lives in one world, so nothing needs undoing. The same scenarios pass unbroken in the
suite itself.
"""

import os
from importlib import import_module

import pytest
from wrapt import wrap_function_wrapper

from pytest_zero3 import WeightsError, verify_save
from pytest_zero3.suite.scenario import Case

pytestmark = [
    pytest.mark.zero(stage=3, world_size=2),
    pytest.mark.zero_requires("trl", "lightning"),
]

ENGINE = "deepspeed:DeepSpeedEngine"
GATHER = f"{ENGINE}._zero3_consolidated_16bit_state_dict"


def patch(target, wrapper):
    wrap_function_wrapper(*target.split(":"), wrapper)


def after(target, change):
    """``change(result, self)`` may alter what ``target`` returns, on the ranks that get it."""

    def wrapper(wrapped, self, args, kwargs):
        result = wrapped(*args, **kwargs)
        if result is not None:
            change(result, self)
        return result

    return lambda: patch(target, wrapper)


def force(target, **forced):
    return lambda: patch(target, lambda call, _, args, kwargs: call(*args, **kwargs | forced))


def skip(target):
    return lambda: patch(target, lambda *_: None)


def swap(first, second):
    return lambda state, _: state.update({first: state[second], second: state[first]})


def lose_last_element(state, _):
    state["block.0.weight"].view(-1)[-1] = 0


def stale_values():
    import copy

    first = {}

    def remember(wrapped, _, args, kwargs):
        first.update(copy.deepcopy(kwargs["model"].state_dict()))
        return wrapped(*args, **kwargs)

    patch("deepspeed:initialize", remember)
    after(GATHER, lambda state, _: state.update(first))()


def damage_the_live_model():
    def wrapper(wrapped, self, args, kwargs):
        result = wrapped(*args, **kwargs)
        self.module.frozen.weight.ds_tensor.mul_(2)
        return result

    patch(f"{ENGINE}.save_16bit_model", wrapper)


def truncate_a_rank_file():
    def wrapper(wrapped, _, args, kwargs):
        wrapped(*args, **kwargs)
        if (path := kwargs.get("path") or args[1]).endswith("rank_1_mp_rank_00_optim_states.pt"):
            os.truncate(path, 1000)

    patch("deepspeed.runtime.checkpoint_engine:TorchCheckpointEngine.save", wrapper)


def no_gather_in_accelerate():
    patch("accelerate:Accelerator.get_state_dict", lambda *call: call[2][0].module.state_dict())


def load_skips_a_tensor():
    def wrapper(wrapped, _, args, kwargs):
        args[1].pop("model.layers.0.mlp.up_proj.weight", None)
        return wrapped(*args, **kwargs)

    patch("transformers.modeling_utils:_load_state_dict_into_zero3_model", wrapper)


def keep_only(word):
    return lambda state, _: [state.pop(key) for key in list(state) if word not in key]


SAVE, RESUME = "deepspeed:test_deepspeed_save", "deepspeed:test_deepspeed_resume"
PEFT_STATE = "peft.peft_model:get_peft_model_state_dict"
TO_FP32 = "deepspeed.utils.zero_to_fp32:convert_zero_checkpoint_to_fp32_state_dict"

#: The mutant, the test and row that must catch it, and what that must say.
MUTANTS = {
    "buffer_dropped": (after(GATHER, lambda s, _: s.pop("scale")), SAVE, "fp32", "missing-keys"),
    "stale_values": (stale_values, SAVE, "fp32", "stale-values|wrong-values"),
    "tensors_swapped": (after(GATHER, swap("scale", "frozen.bias")), SAVE, "fp32", "swapped"),
    "padded_element_lost": (after(GATHER, lose_last_element), SAVE, "bf16", "block.0.weight"),
    "integer_buffer_cast": (
        after(GATHER, lambda state, _: state.update(order=state["order"].float())),
        *(SAVE, "fp32", "wrong-dtype"),
    ),
    "live_model_damaged": (damage_the_live_model, SAVE, "fp32", "frozen.weight"),
    "rank_file_truncated": (truncate_a_rank_file, SAVE, "checkpoint", "damaged-file"),
    "frozen_left_out": (force(TO_FP32, exclude_frozen_parameters=True), SAVE, "to_fp32", "missing"),
    "optimizer_state_ignored": (
        force(f"{ENGINE}.load_checkpoint", load_optimizer_states=False),
        *(RESUME, "fp32", "values"),
    ),
    "module_state_ignored": (skip(f"{ENGINE}.load_module_state_dict"), RESUME, "fp32", "scale"),
    "placeholders_saved": (
        no_gather_in_accelerate,
        *("accelerate:test_accelerate_save", "get_state_dict", "empty-tensors"),
    ),
    "tensor_not_loaded": (
        load_skips_a_tensor,
        *("transformers:test_from_pretrained", "llama", "up_proj"),
    ),
    "modules_to_save_dropped": (
        after(PEFT_STATE, keep_only("lora_")),
        *("peft:test_adapter_save", "modules_to_save", "missing-keys"),
    ),
    "adapter_emptied": (
        after(PEFT_STATE, keep_only("nothing")),
        *("trl:test_trl_save", "sft_lora", "no-tensors"),
    ),
    "adapter_not_loaded": (
        after("peft.peft_model:load_peft_weights", keep_only("lora_A")),
        *("peft:test_adapter_save", "lora", "not close"),
    ),
    "lightning_forgets_optimizer": (
        force(f"{ENGINE}.load_checkpoint", load_optimizer_states=False),
        *("lightning:test_lightning_resume", "trainer", "values"),
    ),
}


def mutated(world, request, name):
    """Break the library. Returns the test and the case that must notice, and the symptom."""
    mutate, where, row, symptom = MUTANTS[name]
    library, function = where.split(":")
    test = getattr(import_module(f"pytest_zero3.suite.test_{library}"), function)
    (rows,) = [mark.args[1] for mark in test.pytestmark if mark.name == "parametrize"]
    (scenario,) = [each.values[0] for each in rows if each.id == row]
    mutate()
    return test, Case(scenario, world, request.getfixturevalue), symptom


@pytest.mark.parametrize("name", MUTANTS)
def test_the_suite_catches(zero_world, request, name):
    test, case, symptom = mutated(zero_world, request, name)
    with pytest.raises(AssertionError, match=symptom):
        test(case)


DAMAGE_A_SAVE = [
    name for name, row in MUTANTS.items() if row[1].endswith("_save") and "loaded" not in name
]


@pytest.mark.parametrize("name", DAMAGE_A_SAVE)
def test_the_guard_catches(zero_world, request, name):
    _, case, symptom = mutated(zero_world, request, name)
    trained = case.run()
    saved = trained.save()
    # Telling swapped values from other wrong ones takes whole tensors.
    with pytest.raises(WeightsError, match=symptom.replace("swapped", "frozen.bias")):
        verify_save(trained.model, saved)
