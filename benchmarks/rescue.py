"""Time and memory of ``zero3 rescue`` and ``verify_save``. Exits 1 if a target is missed.

    python benchmarks/rescue.py

Needs Linux, 16 GB of memory, and 10 GB in the temporary folder. Every run finds its input in the
page cache, and the rivals take turns.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import TORCHRUN, seconds

RUNS = 5
SAVES = Path(__file__).with_name("saves.py")
LARGEST_TENSOR_MB = 32_000 * 1024 * 4 / 1e6
IN_FLIGHT_MB = 2 * 2**22 / 1e6
# A child's own high-water mark. The one in its rusage starts at that of this process.
MEASURED = """
import atexit, re, runpy, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
del sys.argv[0]
run = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
run(sys.argv[0], run_name="__main__")
"""


def train(folder, layers, *options):
    folder.mkdir()
    seconds(*TORCHRUN, "--nproc-per-node=2", SAVES, folder, layers, *options, DS_ACCELERATOR="cpu")


def measure(out, *words):
    """Seconds and peak MB of a whole process that writes to ``out``."""
    start = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, *map(str, words)]
    said = subprocess.run(command, check=True, capture_output=True).stdout
    took = time.perf_counter() - start
    shutil.rmtree(out, ignore_errors=True)
    return took, int(said.split()[-1]) * 1024 / 1e6


def main(folder):
    met = []

    def report(what, value, is_met, detail):
        met.append(is_met)
        print(f"{'ok  ' if is_met else 'MISS'} {what}: {value:.2f} ({detail})", flush=True)

    train(folder / "small", 2)
    train(folder / "large", 23)
    out, source = folder / "out", folder / "large" / "checkpoint"
    rescue = "pytest_zero3", "rescue", "--output", out
    (idle := folder / "idle.py").write_text("from transformers import LlamaForCausalLM")
    config = f"--config={folder / 'large' / 'config'}"
    rivals = {
        "zero_to_fp32.py": (source / "zero_to_fp32.py", source, out, "--safe_serialization"),
        "zero_to_fp32.py to a torch file": (source / "zero_to_fp32.py", source, out),
        "rescue": (*rescue, source),
        "rescue to bfloat16": (*rescue, source, "--dtype=bfloat16"),
        "rescue, held to a config": (*rescue, source, config),
        "rescue, with a config and --quick": (*rescue, source, config, "--quick"),
        "rescue, a tenth of the tensors": (*rescue, folder / "small" / "checkpoint"),
        "importing the model's class": (idle,),
    }
    runs = [{name: measure(out, *words) for name, words in rivals.items()} for _ in range(RUNS)]
    took = {name: statistics.median(run[name][0] for run in runs) for name in rivals}
    peak = {name: max(run[name][1] for run in runs) for name in rivals}
    for name in rivals:
        print(f"     {name}: {took[name]:.2f} s, {peak[name]:.0f} MB")
    ratio = min(took[name] for name in rivals if name.startswith("zero_to")) / took["rescue"]
    report("rescue's speed over zero_to_fp32.py's", ratio, ratio >= 3, "3 or more")
    most = max(peak[name] for name in rivals if name.startswith("rescue"))
    report("rescue's peak MB", most, most < 500, "under 500")
    growth = peak["rescue"] - peak["rescue, a tenth of the tensors"]
    detail = f"none, give or take the {IN_FLIGHT_MB:.0f} that its two threads hold at a time"
    report("its further MB for 210 tensors over 21", growth, growth < IN_FLIGHT_MB, detail)

    shutil.rmtree(folder / "large")
    train(folder / "verify", 23, "--verify")
    costs = [
        json.loads(row) for row in (folder / "verify" / "costs.jsonl").read_text().splitlines()
    ]
    for saver in dict.fromkeys(row[0] for row in costs):
        saving, verifying, memory = zip(*(row[1:] for row in costs if row[0] == saver), strict=True)
        times = statistics.median(verifying), statistics.median(saving)
        detail = "at most 1; {:.2f} s against {:.2f} s".format(*times)
        report(f"verifying over {saver}", times[0] / times[1], times[0] <= times[1], detail)
        held = max(memory) / LARGEST_TENSOR_MB
        report(
            "  its memory, in largest tensors", held, held <= 2, f"at most 2; {max(memory):.0f} MB"
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
