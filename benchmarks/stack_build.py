"""How long a stack takes to be ready, against a cold torchrun launch. Exits 1 on a missed target.

    python benchmarks/stack_build.py [STACK]

The first build, which is not timed, fills uv's download cache.
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

from timing import cold_launch, empty_cache, seconds


def main(stack: str, folder: Path) -> int:
    def build(cache: int) -> float:
        args = ["-m", "pytest_zero3", "matrix", "--stack", stack, "--build-only"]
        return seconds(*args, ZERO3_CACHE_DIR=str(folder / str(cache)))

    build(0)
    builds, launches = [], []
    for cache in (1, 2, 3):
        builds.append(build(cache))
        launches.append(cold_launch())
    fresh, launch = statistics.median(builds), statistics.median(launches)
    cached = statistics.median(build(0) for _ in range(5))
    print(f"cold torchrun launch of one ZeRO-3 step: {launch:.1f} s")
    print(f"building {stack}: {fresh:.1f} s, {fresh / launch:.2f} launches (target: under 2)")
    print(f"cached {stack}: {cached:.2f} s (target: under 1 s)")
    return 0 if fresh < 2 * launch and cached < 1 else 1


if __name__ == "__main__":
    with empty_cache() as name:
        sys.exit(main(sys.argv[1] if sys.argv[1:] else "2025-03", Path(name)))
