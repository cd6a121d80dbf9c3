"""What judging a peft pull request costs, in cold launches. Exits 1 past 5.

    python benchmarks/pull_request.py PEFT_CLONE

The clone is only read. A copy of its HEAD is the base, and each run judges a new commit on top of
it that breaks nothing. An earlier commit, which is not timed, has put the base in the cache.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import cold_launch, empty_cache, seconds

RUNS = 3


def git(folder, *words):
    who = "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"
    subprocess.run(["git", "-C", folder, *who, *words], check=True, capture_output=True)


def main(clone, folder, cache):
    git(folder, "clone", clone.resolve(), "peft")
    checkout = folder / "peft"
    git(checkout, "tag", "base")

    def judge(number):
        with (checkout / "src/peft/utils/other.py").open("a") as file:
            print(f"CHANGE = {number}", file=file)
        git(checkout, "commit", "--all", f"--message=Change {number}")
        change = "--stack", "current", "--with", checkout, "--against", "base"
        tests = "-m", "peft", "--zero-stage=3", "--zero-device=cpu"
        words = "-m", "pytest_zero3", "matrix", *change, "--", *tests
        return seconds(*words, cwd=folder, ZERO3_CACHE_DIR=cache)

    uncached = judge(0)
    runs = [(cold_launch(), judge(number + 1)) for number in range(RUNS)]
    launch, cached = map(statistics.median, zip(*runs, strict=True))
    print(f"a cold launch: {launch:.1f} s")
    print(f"with an empty cache: {uncached:.1f} s, {uncached / launch:.1f} launches")
    print(f"with a cached base: {cached:.1f} s, {cached / launch:.1f} launches (target: 5 or less)")
    return 0 if cached <= 5 * launch else 1


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name, empty_cache() as stacks:
        sys.exit(main(Path(sys.argv[1]), Path(name), stacks))
