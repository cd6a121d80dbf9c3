"""All sweeps at stage 3, in cold launches. Exits 1 past 100. Further arguments go to pytest.

python benchmarks/sweeps.py --zero-report=sweeps.json
"""

import statistics
import sys
from pathlib import Path

from timing import cold_launch, seconds

SWEEPS = Path(__file__).parents[1] / "pytest_zero3" / "suite" / "sweeps"

before = [cold_launch(), cold_launch()]
sweeps = seconds("-m", "pytest", SWEEPS, "--zero-stage=3", "-q", *sys.argv[1:])
launch = statistics.median([*before, cold_launch()])
print(f"sweeps {sweeps:.0f} s, a cold launch {launch:.1f} s: {sweeps / launch:.0f} (at most 100)")
sys.exit(sweeps / launch > 100)
