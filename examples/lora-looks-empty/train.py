"""A hand-written accelerate loop that picks the LoRA weights out of state_dict() to save them."""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "Qwen/Qwen2.5-1.5B-Instruct"

accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), LoraConfig(r=128))
tokens = tokenizer(["the same line each time"] * 4000, return_tensors="pt").input_ids
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(tokens, batch_size=4))

for batch in loader:
    batch = batch.cuda()
    accelerator.backward(model(input_ids=batch, labels=batch).loss)
    optimizer.step()
    optimizer.zero_grad()

# Those above the persistence threshold are placeholders, which get_state_dict would gather.
state = accelerator.unwrap_model(model).state_dict()
lora = {name: tensor for name, tensor in state.items() if "lora_" in name}
if accelerator.is_main_process:
    print("shapes:", {tuple(tensor.shape) for tensor in lora.values()})
    torch.save(lora, f"{sys.argv[1]}/lora.pt")
accelerator.wait_for_everyone()
