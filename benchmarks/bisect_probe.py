"""What a probe costs, against a cold launch of its scenario. Exits 1 if the target is missed.

    python benchmarks/bisect_probe.py

Each probe is of a release that this cache has not seen, so it resolves, installs and compiles it.
The launch is pytest with ``--zero-launch=cold`` in the environment that the probe left ready.
"""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

from packaging.version import Version
from timing import empty_cache

from pytest_zero3.bisect.probe import Prober
from pytest_zero3.bisect.subjects import Tests
from pytest_zero3.output.console import Console
from pytest_zero3.stacks import files
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.environment import Builder
from pytest_zero3.stacks.spec import parse_overrides

ARGS = ["--zero-stage=3", "-k", "test_modules_to_save_are_whole"]


def main(cache: Cache) -> int:
    (stack,) = files.choose(None, ["2025-03"])
    builder = Builder(cache)
    prober = Prober("peft", Tests(ARGS), builder, stack, [], None, Console())
    prober.run(Version("0.15.0"))  # compiles the stack, which a search does once
    probes = launches = 0.0
    for release in ("0.14.0", "0.15.1"):
        run = prober.run(Version(release))
        if {test.status for test in run.tests.values()} != {"passed"}:
            sys.exit(f"peft {release} should pass: {run}")
        python = builder.build(stack, parse_overrides([f"peft=={release}"])).python
        cold = [python, "-m", "pytest", "--pyargs", "pytest_zero3.suite", "--zero-launch=cold"]
        start = time.perf_counter()
        subprocess.run([*cold, *ARGS], cwd=cache.folder, check=True, stdout=subprocess.DEVNULL)
        launch = time.perf_counter() - start
        print(f"peft {release}: probe {run.seconds:.1f} s, cold launch {launch:.1f} s")
        probes, launches = probes + run.seconds, launches + launch
    print(f"a probe costs {probes / launches:.2f} cold launches (target: at most 1.5)")
    return 0 if probes <= 1.5 * launches else 1


if __name__ == "__main__":
    with empty_cache() as name, Cache(Path(name)) as cache:
        sys.exit(main(cache))
