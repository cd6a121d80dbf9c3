"""Run by torchrun: trains a Llama of 427 million parameters for a step, and saves it.

    saves.py FOLDER LAYERS [--verify]

That size takes 23 layers.

With ``--verify``, each rank adds the cost of every save and of verifying it to FOLDER/costs.jsonl.
"""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

RUNS = 3
MODEL = LlamaConfig(
    vocab_size=32_000,
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=int(sys.argv[2]),
    num_attention_heads=16,
    num_key_value_heads=8,
    architectures=["LlamaForCausalLM"],
)
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "sub_group_size": 50_000_000,
        "reduce_bucket_size": 10_000_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.6


def measured(work):
    """Seconds until every rank has done it, and how far this rank's memory rose meanwhile."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start, megabytes("VmHWM") - before


def compare(engine, folder):
    from pytest_zero3 import verify_save

    out = folder / "out"

    def export():
        state = engine._zero3_consolidated_16bit_state_dict()
        if dist.get_rank() == 0:
            engine.module.save_pretrained(out, state_dict=state)

    savers = {
        "save_pretrained": export,
        "save_16bit_model": lambda: engine.save_16bit_model(str(out)),
        "save_checkpoint": lambda: engine.save_checkpoint(str(out)),
    }
    for name, save in [*savers.items()] * RUNS:
        saving, _ = measured(save)
        verifying, memory = measured(lambda: verify_save(engine, out, strict=True))
        with open(folder / "costs.jsonl", "a") as file:
            print(json.dumps([name, saving, verifying, memory]), file=file)
        if dist.get_rank() == 0:
            shutil.rmtree(out)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = LlamaForCausalLM(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    ids = torch.arange(8)[None]
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
    if "--verify" in sys.argv:
        compare(engine, folder)
    else:
        engine.save_checkpoint(str(folder / "checkpoint"))
        MODEL.save_pretrained(folder / "config")
