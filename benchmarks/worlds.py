"""Warm worlds beside the other ways to run 1 and 100 two-rank tests of one ZeRO-3 step.

    python benchmarks/worlds.py

Exits 1 on a missed target. Each time is the median of three runs, in which the rivals take turns. A
cold launch and a fresh pool share nothing between tests, so their time for many is multiplied.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import STEP, seconds, torchrun

COUNTS, RUNS = (1, 100), 3
TESTS = """
import os, psutil, pytest, step

@pytest.mark.parametrize("index", range(int(os.environ["COUNT"])))
def test_step(zero_world, index):
    step.step()
    if index == 0 or index == int(os.environ["COUNT"]) - 1:
        child = psutil.Process()  # a host, and the pages that its child does not share
        used = child.parent().memory_info().rss + child.memory_full_info().uss
        with open("memory", "a") as file:
            print(used, file=file)
"""


def warm(count, folder):
    options = ["--zero-stage=3", "--zero-device=cpu", "--zero-launch=warm"]
    variables = {"COUNT": str(count), "PYTHONPATH": str(STEP.parent)}
    return seconds("-m", "pytest", *options, cwd=folder, **variables)


def main(folder):
    (folder / "test_step.py").write_text(TESTS)
    rivals = {
        "warm worlds": lambda count: warm(count, folder),
        "bare fork": lambda count: torchrun("fork", count),
        "reused process group": lambda count: torchrun("reuse", count),
    }
    runs = [{(n, c): run(c) for c in COUNTS for n, run in rivals.items()} for _ in range(RUNS)]
    times = {
        name: [statistics.median(run[name, count] for run in runs) for count in COUNTS]
        for name in rivals
    }
    launch = times["reused process group"][0]  # One test in it is a cold launch.
    pools = [seconds(STEP, "pool", 1, DS_ACCELERATOR="cpu") for _ in range(RUNS)]
    times["fresh process pool"] = [count * statistics.median(pools) for count in COUNTS]
    times["cold torchrun"] = [count * launch for count in COUNTS]
    further = {name: (row[-1] - row[0]) / (COUNTS[-1] - 1) for name, row in times.items()}

    print(f"{'seconds for':22}", *(f"{count:>7}" for count in COUNTS), " each further test")
    for name, row in times.items():
        print(f"{name:22}", *(f"{each:7.1f}" for each in row), f"{further[name]:8.3f}")
    speed_up = times["cold torchrun"][-1] / times["warm worlds"][-1]
    overhead = further["warm worlds"] / further["bare fork"]
    single = times["warm worlds"][0] / launch
    memory = max(map(int, (folder / "memory").read_text().split())) / 1e9
    print(f"100 tests: {speed_up:.1f} times faster than cold launches (target: 25 or more)")
    print(f"a further test: {overhead:.2f} bare forks (target: 1.2 or less)")
    print(f"a single test: {single:.2f} cold launches (target: 1.5 or less)")
    print(f"memory per rank: {memory:.2f} GB (target: under 1)")
    return 0 if speed_up >= 25 and overhead <= 1.2 and single <= 1.5 and memory < 1 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
