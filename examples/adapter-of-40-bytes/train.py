"""LoRA fine-tuning with trl's SFTTrainer, which saves by itself as it goes."""

import argparse
import os

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="google/gemma-3-4b-it")
parser.add_argument("--output", default="sft-lora")
options = parser.parse_args()

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)
sums = [f"{a} and {b} make {a + b}" for a in range(30) for b in range(30)]
trainer = SFTTrainer(
    model,
    SFTConfig(
        options.output,
        bf16=True,
        optim="paged_adamw_32bit",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        save_steps=1000,
        max_length=4096,
    ),
    train_dataset=Dataset.from_dict({"text": sums}),
    processing_class=AutoTokenizer.from_pretrained(options.model),
    peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
)
trainer.train()
