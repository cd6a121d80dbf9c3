"""What holding a checkpoint to its config costs. Exits 1 if a target is missed.

    python benchmarks/check_config.py

The checkpoint is a sparse one of Llama 3's 70 billion parameters. Needs Linux, a clone with its
history, and a temporary folder that allows sparse files.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from check import CHECK, process

ROUNDS = 5
#: The last release whose check asked no library.
BEFORE = "8893966"
SIZES = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def write_checkpoint(folder: Path, shards: int = 30) -> None:
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **SIZES)
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    keys, weight_map = list(state), {}
    for number in range(shards):
        name, header, end = f"model-{number + 1:05}-of-{shards:05}.safetensors", {}, 0
        for key in keys[number::shards]:
            start, end = end, end + 2 * state[key].numel()
            header[key] = {"dtype": "BF16", "shape": state[key].shape, "data_offsets": [start, end]}
            weight_map[key] = name
        text = json.dumps(header).encode()
        with open(folder / name, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def checkout(commit: str, folder: Path) -> str:
    """Code that runs the check of this commit. Both sides are compiled beforehand."""
    folder.mkdir()
    root = Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "-C", root, "archive", commit, "pytest_zero3"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return f"sys.path.insert(0, {str(folder)!r}); {CHECK}"


def main(scratch: Path) -> int:
    write_checkpoint(one := scratch / "run" / "checkpoint-1")
    for step in range(2, 201):
        (copy := one.with_name(f"checkpoint-{step}")).mkdir()
        for file in one.iterdir():
            os.link(file, copy / file.name)
    old, new = checkout(BEFORE, scratch / "old"), checkout("HEAD", scratch / "new")
    commands = {
        "before": (old, one),
        "quick": (new, one, "--quick"),
        "import": ("from transformers import LlamaForCausalLM",),
        "full": (new, one, "--strict"),
        "many": (new, one.parent, "--strict"),
    }
    # They take turns, so that noise hits all alike.
    rounds = [{k: process(*each, runs=1) for k, each in commands.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in commands}
    peak = max(each["full"][1] for each in rounds)
    print(", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))
    figures = [
        ("--quick over the check before it", seconds["quick"] / seconds["before"], 1.0),
        ("the full check over importing the class", seconds["full"] / seconds["import"], 1.5),
        ("its peak memory, MB", peak, 1000),
        ("200 checkpoints over one", seconds["many"] / seconds["full"], 2.0),
    ]
    for what, value, limit in figures:
        print(f"{'ok  ' if value <= limit else 'MISS'} {what}: {value:.2f} (at most {limit})")
    return 0 if all(value <= limit for _, value, limit in figures) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
