"""LoRA through Trainer, with the embeddings and the head trained in full."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

NAME = "microsoft/Phi-4-mini-instruct"

arguments = TrainingArguments(sys.argv[1], bf16=True, tf32=True, save_strategy="no")
base = AutoModelForCausalLM.from_pretrained(
    NAME, torch_dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)
lora = LoraConfig(target_modules=["qkv_proj"], modules_to_save=["embed_tokens", "lm_head"])
ids = AutoTokenizer.from_pretrained(NAME)("one row is as good as another").input_ids
rows = [{"input_ids": ids, "labels": ids}] * 10_000
trainer = Trainer(get_peft_model(base, lora), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
