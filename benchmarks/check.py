"""Time and memory of ``zero3 check``. Exits 1 if a target is missed.

    python benchmarks/check.py

Needs Linux, a temporary folder that allows sparse files, and 2.5 GB of real space in it.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from pytest_zero3.weights import check_weights

RUNS = 3
TENSOR_MB = 16
# A child's own high-water mark. The one in its rusage starts at that of this process.
MEASURED = """
import sys
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
CHECK = "from pytest_zero3.cli import main; assert main(['check', *sys.argv[1:]]) == 0"


def process(code: str, *args: object, runs: int = RUNS) -> tuple[float, float]:
    """Median seconds and peak MB of a fresh interpreter."""
    seconds, peaks = [], []
    for _ in range(runs):
        start = time.perf_counter()
        command = [sys.executable, "-c", MEASURED.format(code), *map(str, args)]
        out = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        seconds.append(time.perf_counter() - start)
        peaks.append(int(out.split()[-1]) * 1024 / 1e6)
    return statistics.median(seconds), max(peaks)


def sparse_file(path: Path, tensors: int = 800, side: int = 5000) -> None:
    size = side * side * 2
    header = {
        f"layers.{n}.weight": {
            "dtype": "BF16",
            "shape": [side, side],
            "data_offsets": [n * size, (n + 1) * size],
        }
        for n in range(tensors)
    }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + tensors * size)


def write(path: Path, tensors: int, values: int, shift: float = 0) -> Path:
    torch.manual_seed(0)
    state = {f"layers.{n}.weight": torch.randn(values) + shift for n in range(tensors)}
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def compare_seconds(saved: Path, reference: Path, sound: bool, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        assert bool(check_weights(saved, reference)) != sound
    return (time.perf_counter() - start) / repeats


def scaling(folder: Path, suffix: str, sound: bool) -> tuple[float, float]:
    """Seconds for 300 and for 3000 tensors.

    They take turns, and the small one is repeated to last as long, so that noise hits both alike.
    """
    cases = [
        (
            write(folder / f"saved{tensors}{suffix}", tensors, 4096, shift=0 if sound else 1),
            write(folder / f"reference{tensors}{suffix}", tensors, 4096),
            sound,
            3000 // tensors,
        )
        for tensors in (300, 3000)
    ]
    small, large = zip(*([compare_seconds(*c) for c in cases] for _ in range(RUNS)), strict=True)
    return min(small), min(large)


def main(folder: Path) -> int:
    met = []

    def report(what: str, value: float, limit: float, detail: str) -> None:
        met.append(value <= limit)
        print(f"{'ok  ' if met[-1] else 'MISS'} {what}: {value:.2f} (at most {limit}; {detail})")

    torch_seconds, torch_mb = process("import torch")
    sparse_file(huge := folder / "huge.safetensors")
    seconds, peak = process(CHECK, huge)
    size = f"{huge.stat().st_size / 1e9:.0f} GB"
    detail = f"{seconds:.2f} s against {torch_seconds:.2f} s"
    report(f"shapes of {size}, time over import torch", seconds / torch_seconds, 0.5, detail)
    report(f"shapes of {size}, peak MB", peak, 150, f"import torch: {torch_mb:.0f}")

    for suffix in (".safetensors", ".bin"):
        files = [write(folder / f"{name}{suffix}", 50, TENSOR_MB * 250_000) for name in "ab"]
        _, peak = process(CHECK, files[0], "--reference", files[1], runs=1)
        detail = f"{peak:.0f} MB for two files of 50 tensors of {TENSOR_MB} MB"
        held = (peak - torch_mb) / TENSOR_MB
        report(f"values, {suffix}, tensors' worth above import torch", held, 6, detail)

        for sound in (True, False):
            times = scaling(folder, suffix, sound)
            what = f"values, {suffix}, {'all equal' if sound else 'all wrong'}"
            detail = f"{times[0]:.3f} s, then {times[1]:.3f} s"
            report(f"{what}, 3000 tensors over 300", times[1] / times[0], 12, detail)
        for file in files:
            file.unlink()
    return 0 if all(met) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
