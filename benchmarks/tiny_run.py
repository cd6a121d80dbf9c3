"""``zero3 run --tiny`` on a script for a model of 4 billion parameters, against a cold launch.

The model is a folder with a config of Gemma 3 4B's sizes, whose vocabulary is among the largest.
"""

import json
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from timing import cold_launch, seconds

CONFIG = Path(__file__).parents[1] / "examples" / "adapter-of-40-bytes" / "maintainer.yaml"
MODEL = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
}
SCRIPT = """
import sys, torch, transformers as tf
args = tf.TrainingArguments(sys.argv[2], bf16=True, optim="paged_adamw_32bit", save_steps=1000)
model = tf.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4096))] * 100_000
tf.Trainer(model, args, train_dataset=rows).train()
"""


def watch_memory(peaks, over):
    while not over.wait(0.5):
        for process in psutil.Process().children(recursive=True):
            try:
                if "pytest_zero3.script.rank.main" in process.cmdline():
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024)
            except (psutil.Error, OSError, IndexError):  # it has just ended
                continue


def main(folder):
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "train.py").write_text(SCRIPT)
    peaks, over, tiny, cold = [], threading.Event(), [], []
    threading.Thread(target=watch_memory, args=(peaks, over), daemon=True).start()
    for turn in range(3):
        command = "run", "--tiny", "--config", CONFIG, "train.py", folder, f"out-{turn}"
        tiny.append(seconds("-m", "pytest_zero3", *command, cwd=folder))
        cold.append(cold_launch())
    over.set()
    tiny, cold, peak = statistics.median(tiny), statistics.median(cold), max(peaks) / 1e9
    print(f"{tiny:.1f} s, or {tiny / cold:.1f} cold launches of {cold:.1f} s (target: 3 or less)")
    print(f"peak memory of a rank: {peak:.2f} GB (target: under 2)")
    return tiny > 3 * cold or peak >= 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
