"""Each misuse of an engine or a checkpoint gets its cause, and goes when the fix is followed."""

import traceback

import pytest

from pytest_zero3 import libraries
from pytest_zero3.script.advice.crashes import cause_of, traceback_text

pytestmark = [
    pytest.mark.zero(stage=3, world_size=2),
    pytest.mark.zero_requires("transformers", "accelerate"),
    pytest.mark.filterwarnings("ignore"),
]

FIXES = {
    "batch_sizes": "remove train_batch_size",
    "unlike_arguments": 'write "auto"',
    "stage_2_without_optimizer": "stage 0 in a config of its own",
    "evaluation_first_at_stage_2": "set eval_on_start=True",
    "training_twice": "train once with each Trainer",
    "engine_around_none": "only for a model that exists",
    "save_before_training": "from a callback's on_train_begin",
    "empty_group": "leave empty parameter groups out",
    "nothing_to_train": "unfreeze what is to be trained",
    "optimizer_of_another_model": "build the optimizer from that module",
    "optimizer_of_two_models": "part of the one module",
    "save_without_optimizer": "only on the engines that train",
    "backward_without_optimizer": "pass the optimizer",
    "late_head": "add heads and adapters",
    "late_copy": "make copies, before the engine",
    "second_engine": "a new model for each further engine",
    "gather_in_forward": "drop GatheredParameters",
    "reduced_twice": "'use_reentrant': False",
    "reduced_twice_at_stage_3": "'use_reentrant': False",
    "loss_without_gradient": "have the checkpointed input require a gradient",
    "gradient_is_none": "safe_get_full_grad",
    "pickled_module": "save its weights instead",
    "compiled_wrapper": "call model.compile()",
    "flat_buffer": "save copies",
    "unfilled_auto": "write the value in the config",
    "auto_under_a_short_name": "put stage3_ before",
    "copy_of_placeholders": "a second time in place of a copy",
    "optimizer_for_a_frozen_model": "for a frozen model, remove that section",
    "optimizer_for_a_frozen_model_in_bf16": "for a frozen model, remove that section",
    "optimizer_for_matrices": "element by element",
    "inference_mode": "evaluate under torch.no_grad()",
    "second_side": "take it from parameter.ds_shape",
    "auto_batch_size": "as numbers",
    "names_of_partitions": "before the engine is built",
    "layer_of_no_size": "from parameter.ds_shape",
    "tensor_of_values": "write torch.tensor(...)",
    "wrapper_under_init": "raise AttributeError for the inner module's own name",
    "hook_without_weights": "pass over an empty list",
    "hook_without_models": "have the hook return",
    "batches_of_no_size": "train_micro_batch_size_per_gpu as a number",
    "two_models": "into one nn.Module",
    "engine_for_a_model": "accelerator.unwrap_model(model)",
    "gather_at_stage_2": "take engine.module.state_dict()",
    "hpz_without_optimizer": "remove zero_hpz_partition_size",
    "optimizer_of_bare_model": "pass what deepspeed.initialize",
    "flag_for_a_section": "the kind of value that is asked for",
    "late_read_outside": "register_external_parameter",
    "no_reference_model": "pass that as ref_model",
    "batch_too_small": "a multiple of the micro-batch",
    "two_optimizers": 'remove the "optimizer"',
    "config_without_width": "set model.config.hidden_size",
    "model_alone": "saved without save_only_model",
    "best_model_alone": "leave out save_only_model or load_best_model_at_end",
    "other_stage": "resume at the stage that saved it",
    "other_size": "resume on that many ranks",
    "frozen_left_out": "load_module_strict=False",
    "frozen_otherwise": "freeze and group them alike",
    "grouped_otherwise": "freeze and group them alike",
    "optimizer_state": "use engine.save_checkpoint and load_checkpoint",
    "optimizer_state_at_stage_2": "use engine.save_checkpoint and load_checkpoint",
    "optimizer_state_for_torch": "use engine.save_checkpoint and load_checkpoint",
}
MARKS = {
    # Only rank 0 raises there, and others would wait for it.
    "save_without_optimizer": [pytest.mark.zero(stage=3, world_size=1)],
    "empty_group": [pytest.mark.skipif(not libraries.satisfied("torch>=2.10"), reason="lenient")],
}


@pytest.fixture
def mistakes(zero_world, monkeypatch):
    from tests.script import mistakes

    monkeypatch.chdir(zero_world.tmp_path)
    mistakes.build(mistakes.layers())  # A test needs one engine at its stage, and some get none.
    return mistakes


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in FIXES])
def test_a_mistake_gets_its_fix(mistakes, name):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        getattr(mistakes, name)(fixed=False)
    stack = [tuple(frame) for frame in traceback.extract_tb(caught.tb)]
    found = cause_of(f"{caught.typename}: {caught.value}", stack)
    assert found, caught.exconly()
    assert FIXES[name] in found.fix, traceback_text(stack)


@pytest.mark.parametrize("name", FIXES)
def test_nothing_is_raised_once_that_fix_is_followed(mistakes, name):
    getattr(mistakes, name)(fixed=True)
