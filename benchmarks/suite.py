"""What the whole suite costs at stage 3, in cold torchrun launches. Exits 1 past 8."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from timing import cold_launch, seconds

with tempfile.TemporaryDirectory() as folder:
    launches = [cold_launch(), cold_launch()]
    options = ["--zero-stage=3", "--zero-device=cpu", "--zero-report=report.json"]
    suite = seconds("-m", "pytest", "--pyargs", "pytest_zero3.suite", *options, cwd=folder)
    launch = statistics.median([*launches, cold_launch()])
    report = json.loads(Path(folder, "report.json").read_text())
print(f"{len(report['tests'])} scenarios in {report['worlds']} worlds: {suite:.1f} s")
print(f"that is {suite / launch:.1f} cold launches of {launch:.1f} s (target: 8 or less)")
sys.exit(suite > 8 * launch)
