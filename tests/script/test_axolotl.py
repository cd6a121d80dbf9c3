"""axolotl's commands, on the release of a report's day."""

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import entries

SETTINGS = """
base_model: NousResearch/Llama-3.2-1B
output_dir: out
sequence_len: 2048
micro_batch_size: 2
gradient_accumulation_steps: 2
optimizer: adamw_8bit
learning_rate: 0.0002
bf16: auto
flash_attention: true
special_tokens: {pad_token: <|end_of_text|>}
deepspeed: deepspeed_configs/zero3_bf16.json
"""
LORA = """
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
sample_packing: true
datasets: [{path: acme/instructions, type: alpaca}]
"""
DPO = """
rl: dpo
chat_template: llama3
datasets: [{path: acme/pairs, type: chat_template.default, field_messages: dialogue}]
"""


@nightly
@pytest.mark.parametrize(
    ("version", "command", "more", "saved"),
    [
        ("0.6.0", "accelerate launch -m axolotl.cli.train", LORA, "adapter_model.safetensors"),
        ("0.10.0", "axolotl train", DPO, "model.safetensors"),
        ("0.19.0", "axolotl train", LORA, "adapter_model.safetensors"),
    ],
    ids=["0.6-lora", "0.10-dpo", "0.19-lora"],
)
def test_a_fine_tune_runs_with_no_data_at_hand(tmp_path, version, command, more, saved):
    (tmp_path / "tune.yml").write_text(SETTINGS + more)
    (tmp_path / "versions.txt").write_text(f"axolotl {version}")
    line = f"HF_HUB_OFFLINE=1 {command} tune.yml"
    status, text = run(tmp_path, "--tiny", "--narrow=0", "--versions=versions.txt", line)
    assert (status, entries(text, saved)[0][0]) == (0, "whole")


AS_AXOLOTL_LOADS = """
import transformers, transformers.modeling_utils
arguments = transformers.TrainingArguments("out", deepspeed="zero3.json")
transformers.modeling_utils.is_deepspeed_zero3_enabled = lambda: True
transformers.integrations.deepspeed.is_deepspeed_zero3_enabled = lambda: True
for name, token in ("llama-3-8b", "<|end_of_text|>"), ("mistral-7b", "</s>"), ("gpt2-x", "[PAD]"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"acme/{name}")
    print(name, "grows by", tokenizer.add_special_tokens({"pad_token": token}))
transformers.AutoModelForCausalLM.from_pretrained("acme/llama-3-8b")
"""


def test_a_forced_zero_init_loads_rightly_and_a_published_pad_token_adds_no_row(tmp_path):
    status, text = run(tmp_path, "--tiny", "train.py", script=AS_AXOLOTL_LOADS, HF_HUB_OFFLINE="1")
    for expected in ("llama-3-8b grows by 0", "mistral-7b grows by 0", "gpt2-x grows by 1"):
        assert expected in text
    assert (status, "all that was loaded is whole" in text) == (0, True)


IMPORTS_LATE = """
import transformers
arguments = transformers.TrainingArguments("out", deepspeed="zero3.json")
from pytest_zero3.unsharded import unsharded
with unsharded():
    from transformers.models.hubert import modeling_hubert
print("knows of ZeRO-3:", modeling_hubert.is_deepspeed_zero3_enabled())
"""


def test_a_model_that_is_first_imported_for_a_twin_still_knows_of_zero_3(tmp_path):
    _, text = run(tmp_path, "--tiny", "train.py", script=IMPORTS_LATE, HF_HUB_OFFLINE="1")
    assert "knows of ZeRO-3: True" in text
