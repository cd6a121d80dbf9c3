"""Many world tests under ``-n 2``, one in ten with a fault. Exits 1 on a wrong outcome or a leak.

python benchmarks/soak.py [COUNT]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = """
import ctypes, json, os, signal, time
import psutil, pytest

FAULTS = [
    lambda: 1 / 0,
    lambda: ctypes.string_at(0),
    lambda: os.kill(os.getpid(), signal.SIGKILL),
    lambda: os.kill(os.getpid(), signal.SIGSTOP),
    lambda: os._exit(0),
    lambda: time.sleep(1000),
    lambda: [print("x" * 10_000) for _ in iter(int, 1)],
]

def row(index):
    endless = index % 10 == 9 and index // 10 % len(FAULTS) >= 5
    return pytest.param(index, marks=[pytest.mark.zero(timeout=1)] if endless else [])

@pytest.mark.parametrize("index", map(row, range(int(os.environ["COUNT"]))))
def test_it(zero_world, index):
    import torch
    if index % 10 == 9 and zero_world.rank == index // 10 % 2:
        FAULTS[index // 10 % len(FAULTS)]()
    zero_world.train(zero_world.initialize(torch.nn.Linear(7, 5)), 1)
    if zero_world.rank == 0 and index % 10 == 0:
        host, torchrun, controller = psutil.Process().parents()[:3]
        sample = {"index": index, "time": time.time()}
        for name, process in dict(host=host, torchrun=torchrun, controller=controller).items():
            sample[f"{name} MB"] = process.memory_info().rss / 1e6
            sample[f"{name} descriptors"] = process.num_fds()
        with open("samples", "a") as file:
            print(json.dumps(sample), file=file)
"""


def main(count, folder):
    (folder / "test_soak.py").write_text(TESTS)
    shared_memory = set(os.listdir("/dev/shm"))
    options = ["-n2", "--zero-stage=3", "--zero-report=report.json", "--tb=no", "-q"]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=folder,
        env=os.environ | {"COUNT": str(count), "ZERO3_SOAK": str(folder)},
        stdout=subprocess.DEVNULL,
    )
    tests = json.loads((folder / "report.json").read_text())["tests"]
    index = {test["nodeid"]: int(test["scenario"].partition("[")[2][:-1]) for test in tests}
    wrong = [
        test
        for test in tests
        if test["outcome"] != ("failed" if index[test["nodeid"]] % 10 == 9 else "passed")
    ]
    time.sleep(1)
    left = [
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("ZERO3_SOAK") == str(folder)
    ] + sorted(set(os.listdir("/dev/shm")) - shared_memory)
    print(f"{len(tests)} of {count} tests ran, {len(wrong)} with a wrong outcome; left: {left}")
    for test in wrong[:3]:
        print(test)

    samples = sorted(map(json.loads, (folder / "samples").open()), key=lambda each: each["time"])
    series = {name: [each[name] for each in samples] for name in list(samples[0])[2:]}
    series["seconds in a test"] = [t["duration"] for t in tests if t["outcome"] == "passed"]
    grown = []
    print(f"{'median of':24}first quarter  last quarter")
    for name, values in series.items():
        quarter = len(values) // 4
        first, last = statistics.median(values[:quarter]), statistics.median(values[-quarter:])
        print(f"{name:24}{first:13.2f}{last:14.2f}")
        grown += [name] if last > 1.25 * first else []
    return 1 if wrong or left or grown or len(tests) != count else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1000, Path(name)))
