"""peft: each kind of adapter, created, loaded, saved and merged under ZeRO."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3 import assert_same_weights, snapshot
from pytest_zero3.suite.invariants import check_load, check_resume, check_save, outputs
from pytest_zero3.suite.recipes import Adapted, Pretrained
from pytest_zero3.suite.scenario import BF16, STAGE_3, Case, Scenario, needs, scenarios
from pytest_zero3.suite.trainers import checkpoint, save_model, three_steps

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

pytestmark = pytest.mark.peft

LORA = Adapted()
DORA = Adapted(use_dora=True)
PISSA = Adapted(init_lora_weights="pissa")
EXPERTS = Adapted(
    base=Pretrained("qwen3_moe", num_experts=2),
    target_modules=[],
    target_parameters=["mlp.experts.down_proj"],
)
CLASSIFIER = Adapted(base=Pretrained("llama", head="classifier"), task_type="SEQ_CLS")
HAS_DORA, HAS_PISSA = [needs("peft>=0.9")], [needs("peft>=0.11")]
HAS_EXPERTS = [needs("peft>=0.17", "transformers>=5")]
WHOLE = {"init": False}
RECOMPUTE = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
}


def add_tokens(model: Any) -> None:
    model.resize_token_embeddings(71)


def add_frozen_adapter(model: Any) -> None:
    model.add_adapter("other", Adapted(init_lora_weights=False).peft_config())
    model.set_adapter("default")


def merged(case: Case) -> None:
    """Merge in place, as trl does to hand weights to an inference server, then unmerge."""
    import deepspeed
    import torch

    model = save_model(case).model
    expected, before = outputs(model, case.world.device), snapshot(model)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        model.merge_adapter()
        weights = {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
        model.unmerge_adapter()
    with case.without_zero():
        assert isinstance(case.recipe, Adapted)
        plain = case.recipe.base.build(case).to(case.world.device)
    kept = {name: value for name, value in weights.items() if "lora_" not in name}
    plain.load_state_dict(
        {k.removeprefix("base_model.model.").replace(".base_layer", ""): v for k, v in kept.items()}
    )
    torch.testing.assert_close(outputs(plain, case.world.device), expected)
    # Adding and then subtracting the update rounds, in the last bit.
    assert_same_weights(snapshot(model), before, atol=1e-7)


@scenarios(
    Scenario("lora", LORA, save_model),
    Scenario("lora_checkpoint", LORA, checkpoint),
    Scenario(
        "empty_group",
        LORA,
        save_model,
        marks=[pytest.mark.zero_without_shim("no-empty-parameter-group")],
    ),
    Scenario(
        "lora_gpt2_bf16", Adapted(base=Pretrained("gpt2"), target_modules=None), save_model, BF16
    ),
    Scenario("lora_bias", Adapted(base=Pretrained("qwen2"), bias="all"), save_model),
    Scenario("lora_embedding", Adapted(target_modules=["embed_tokens", "q_proj"]), save_model),
    Scenario("lora_recomputed", LORA, save_model, options=RECOMPUTE),
    Scenario("all_linear", Adapted(target_modules="all-linear"), save_model),
    Scenario("dora", DORA, save_model, marks=HAS_DORA),
    Scenario("ia3", Adapted("IA3Config"), save_model),
    Scenario("prompt_tuning", Adapted("PromptTuningConfig", num_virtual_tokens=5), save_model),
    Scenario("modules_to_save", Adapted(modules_to_save=["lm_head"]), save_model),
    Scenario("classifier", CLASSIFIER, save_model),
    Scenario("target_parameters", EXPERTS, save_model, marks=HAS_EXPERTS),
    # Under zero.Init peft puts trainable tokens on CUDA whatever the device, so this loads whole.
    Scenario(
        "trainable_tokens",
        Adapted(trainable_token_indices=[5, 7, 10]),
        save_model,
        options=WHOLE,
        marks=[needs("peft>=0.15")],
    ),
    Scenario("pissa", PISSA, save_model, options=WHOLE, marks=HAS_PISSA),
    Scenario("resized_embeddings", Adapted(before=add_tokens), save_model),
)
def test_adapter_save(case: Case) -> None:
    check_save(case)


@scenarios(Scenario("lora", Adapted(after=add_frozen_adapter), save_model))
def test_frozen_second_adapter_is_saved(case: Case) -> None:
    check_save(case)


@scenarios(Scenario("lora", LORA, three_steps))
def test_adapter_resume(case: Case) -> None:
    check_resume(case)


@scenarios(Scenario("lora", LORA, merged), Scenario("dora", DORA, merged, marks=HAS_DORA))
def test_adapter_merge(case: Case) -> None:
    case.run()


def created(case: Case, zero: bool) -> Any:
    case.partition_on_load(zero)
    return case.model()


def loaded(case: Case, zero: bool) -> Any:
    folder = case.new_folder()
    with case.without_zero():
        model = case.model()
        if case.world.rank == 0:
            model.save_pretrained(folder)
    case.world.barrier()
    case.partition_on_load(zero)
    return case.recipe.load(case, folder)


@STAGE_3
@scenarios(
    Scenario("new_lora", LORA, created),
    Scenario("new_dora", DORA, created, marks=HAS_DORA),
    Scenario("new_pissa", PISSA, created, marks=HAS_PISSA),
    Scenario("new_modules_to_save", Adapted(modules_to_save=["lm_head"]), created),
    Scenario("new_target_parameters", EXPERTS, created, marks=HAS_EXPERTS),
    Scenario("saved_lora", Adapted(init_lora_weights=False), loaded),
    Scenario("saved_modules_to_save", Adapted(modules_to_save=["lm_head"]), loaded),
)
def test_adapter_load(case: Case) -> None:
    check_load(case)


@pytest.mark.deepspeed
def test_modules_to_save_can_train(zero_world: ZeroWorld) -> None:
    from peft import LoraConfig, get_peft_model

    from pytest_zero3.suite.modules import linear

    model = get_peft_model(linear(), LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"]))
    before, key = snapshot(model), "base_model.model.2.modules_to_save.default.weight"
    zero_world.train(zero_world.initialize(model))
    assert not snapshot(model)[key].equal(before[key])


def fp32_lora_on_bf16(case: Case) -> Any:
    from peft import get_peft_model

    assert isinstance(case.recipe, Adapted)
    cls, folder = case.recipe.base.publish(case)
    case.partition_on_load(True)
    model = cls.from_pretrained(folder, torch_dtype="bfloat16")
    return get_peft_model(model, case.recipe.peft_config())


#: Norms in bf16 and LoRA tensors in fp32 are both below it, so they are gathered together.
PERSISTENT = {"stage3_param_persistence_threshold": 200}


def qlora(case: Case) -> Any:
    import torch
    from peft import get_peft_model
    from transformers import BitsAndBytesConfig

    assert isinstance(case.recipe, Adapted)
    cls, folder = case.recipe.base.publish(case)
    case.partition_on_load(True)
    bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16,
    )
    model = cls.from_pretrained(folder, torch_dtype=torch.bfloat16, quantization_config=bits)
    return get_peft_model(model, case.recipe.peft_config())


@pytest.mark.deepspeed
@scenarios(
    Scenario("fp32_lora", LORA, fp32_lora_on_bf16, BF16 | PERSISTENT),
    Scenario(
        "qlora",
        Adapted(base=Pretrained("llama", hidden_size=64, intermediate_size=64, head_dim=32)),
        qlora,
        BF16,
        marks=[needs("bitsandbytes>=0.48", "transformers>=4.56")],
    ),
)
def test_adapter_on_low_precision_base(case: Case) -> None:
    """The base has another dtype than its adapter, so only the adapter is compared."""
    engine = case.world.initialize(case.run(), **case.scenario.config)
    case.world.train(engine)
    truth, folder = snapshot(engine), case.new_folder()
    if case.world.stage == 3:
        state = engine._zero3_consolidated_16bit_state_dict()
    else:
        state = engine.module.state_dict()
    if case.world.rank == 0:
        engine.module.save_pretrained(folder, state_dict=state)
    case.world.barrier()
    assert_same_weights(folder, truth)
    with case.without_zero():
        assert_same_weights(folder, case.recipe.load(case, folder))
