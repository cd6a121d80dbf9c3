"""Five bug reports in which people found their weights empty or missing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3 import WeightsError, assert_full_shapes, assert_same_weights, count_parameters

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld


@pytest.mark.accelerate
@pytest.mark.peft
def test_lora_looks_empty_until_gathered(zero_world: ZeroWorld, tiny_model: Any) -> None:
    """``state_dict()`` holds placeholders by design. ``get_state_dict`` is the way to ask."""
    import torch
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(tiny_model("qwen2"), lora)
    accelerator = zero_world.accelerator()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    engine, _ = accelerator.prepare(model, optimizer)
    zero_world.train(engine)
    truth = zero_world.full_state_dict(engine)

    naive = {name: tensor for name, tensor in engine.state_dict().items() if "lora_" in name}
    assert naive
    for name, tensor in naive.items():
        whole = truth[name.removeprefix("module.")].shape
        assert tensor.shape == ((0,) if zero_world.stage == 3 else whole)

    gathered = accelerator.get_state_dict(engine)
    if zero_world.rank == 0:
        assert_same_weights(gathered, truth)


@pytest.mark.peft
@pytest.mark.transformers
def test_modules_to_save_are_whole(zero_world: ZeroWorld, tiny_model: Any) -> None:
    """Embeddings trained beside a LoRA adapter are saved with it, and it reloads and merges."""
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import Trainer

    lora = LoraConfig(
        r=3,
        target_modules=["q_proj", "v_proj"],
        modules_to_save=["embed_tokens", "lm_head"],
        task_type="CAUSAL_LM",
    )
    base = tiny_model("llama")
    model = get_peft_model(tiny_model("llama"), lora)
    initial = zero_world.full_state_dict(model)
    rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 11) + i) for i in range(16)]
    trainer = Trainer(model, zero_world.training_args(save_strategy="no"), train_dataset=rows)
    trainer.train()
    truth = zero_world.full_state_dict(model)
    trainer.save_model(str(out := zero_world.tmp_path / "adapter"))
    zero_world.barrier()

    assert_full_shapes(out, truth)
    assert_same_weights(out, truth)
    merged = PeftModel.from_pretrained(base, str(out)).merge_and_unload()
    for name in ("model.embed_tokens", "lm_head"):
        key = f"base_model.model.{name}.modules_to_save.default.weight"
        assert not torch.equal(truth[key], initial[key])
        assert torch.equal(merged.get_submodule(name).weight, truth[key])
    prefix = "base_model.model.model.layers.0.self_attn.q_proj"
    update = truth[f"{prefix}.lora_B.default.weight"] @ truth[f"{prefix}.lora_A.default.weight"]
    torch.testing.assert_close(
        merged.model.layers[0].self_attn.q_proj.weight,
        truth[f"{prefix}.base_layer.weight"] + update * lora.lora_alpha / lora.r,
    )


@pytest.mark.trl
@pytest.mark.peft
@pytest.mark.transformers
@pytest.mark.zero_requires("trl>=0.12")
@pytest.mark.parametrize("gather", [True, None], ids=["gather", "no_gather"])
def test_sft_adapter_is_in_checkpoint(
    zero_world: ZeroWorld, tiny_model: Any, tiny_tokenizer: Any, gather: bool | None
) -> None:
    """``checkpoint-N`` holds the trained adapter, not a file of 40 bytes."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    model = tiny_model("llama")
    config = zero_world.config(stage3_gather_16bit_weights_on_model_save=gather)
    options = {"bf16": True, "save_steps": 2, "gradient_checkpointing": False}
    trainer = SFTTrainer(
        model,
        args=zero_world.training_args(SFTConfig, config, **options),
        train_dataset=Dataset.from_dict({"text": [f"line {i} of text" for i in range(16)]}),
        processing_class=tiny_tokenizer,
        peft_config=LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()
    truth = zero_world.full_state_dict(trainer.model)
    zero_world.barrier()

    moved = [tensor.any() for name, tensor in truth.items() if "lora_B" in name]  # B starts at 0
    assert moved
    assert all(moved)
    assert_same_weights(zero_world.tmp_path / "output" / "checkpoint-2", truth)


@pytest.mark.lightning
def test_fabric_counts_parameters(zero_world: ZeroWorld) -> None:
    """Summing ``numel()`` gives 0 by design, though the weights are there and initialised."""
    import torch

    def build() -> torch.nn.Module:
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 3))

    def naive_count(model: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in model.parameters())

    with zero_world.device:
        plain = build()
    fabric = zero_world.fabric()
    with fabric.init_module():
        model = build()
    expected = 0 if zero_world.stage == 3 else naive_count(plain)
    assert naive_count(model) == expected
    assert count_parameters(model) == naive_count(plain)

    wrapped, _ = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    assert naive_count(wrapped) == expected
    assert count_parameters(wrapped) == naive_count(plain)
    assert_same_weights(zero_world.full_state_dict(wrapped), plain.state_dict())


@pytest.mark.deepspeed
@pytest.mark.parametrize("lost", ["lm_head.weight", "scale"], ids=["gpt2", "buffer"])
def test_named_parameters_saver_is_caught(
    zero_world: ZeroWorld, tiny_model: Any, lost: str
) -> None:
    """``named_parameters()`` has no buffers, nor a tied weight's second name."""
    import deepspeed
    import torch

    model = tiny_model("gpt2", tie_word_embeddings=lost == "lm_head.weight")
    if lost == "scale":
        model.register_buffer("scale", torch.tensor([0.5, 1.5, 2.5]))
    engine = zero_world.initialize(model)
    zero_world.train(engine)
    truth = zero_world.full_state_dict(engine)

    by_hand = {}
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            by_hand[name] = parameter.detach().cpu().clone()
    if zero_world.rank == 0:
        torch.save(by_hand, zero_world.tmp_path / "by_hand.bin")
    engine.save_16bit_model(str(zero_world.tmp_path), "by_engine.bin")
    zero_world.barrier()

    with pytest.raises(WeightsError, match=lost) as caught:
        assert_full_shapes(zero_world.tmp_path / "by_hand.bin", truth)
    assert [tuple(finding.keys) for finding in caught.value.findings] == [(lost,)]
    assert_same_weights(zero_world.tmp_path / "by_engine.bin", truth)
