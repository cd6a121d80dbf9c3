"""What the whole suite costs at stage 3, in cold launches. Exits 1 on a missed target.

    python benchmarks/suite.py

The first run is in a new environment of the stack `current`. uv installs it without bytecode, so
that run compiles every module that it imports. The yardstick's modules are compiled already.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from timing import cold_launch, empty_cache, seconds

RUNS = 3
OPTIONS = ["--zero-stage=3", "--zero-device=cpu"]


def first_run(folder):
    matrix = "-m", "pytest_zero3", "matrix", "--stack", "current"
    with empty_cache() as cache:
        seconds(*matrix, "--build-only", cwd=folder, ZERO3_CACHE_DIR=cache)
        return seconds(*matrix, "--", *OPTIONS, cwd=folder, ZERO3_CACHE_DIR=cache)


def later_run(folder):
    suite = "--pyargs", "pytest_zero3.suite", "--zero-report=report.json"
    return seconds("-m", "pytest", *suite, *OPTIONS, cwd=folder)


def main(folder):
    runs = [(cold_launch(), first_run(folder), later_run(folder)) for _ in range(RUNS)]
    launch, first, later = map(statistics.median, zip(*runs, strict=True))
    report = json.loads(Path(folder, "report.json").read_text())
    print(f"{len(report['tests'])} scenarios in {report['worlds']} worlds")
    print(f"a cold launch: {launch:.1f} s")
    print(f"the first run: {first:.1f} s, {first / launch:.1f} launches (target: 10 or less)")
    print(f"a later run: {later:.1f} s, {later / launch:.1f} launches (target: 8 or less)")
    return 0 if first <= 10 * launch and later <= 8 * launch else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(name))
