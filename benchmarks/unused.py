"""How much later pytest starts with the plugin installed and unused. Exits 1 past 30 ms."""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import seconds

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "test_it.py").write_text("def test_it(): pass")
    pairs = [
        [seconds("-m", "pytest", *extra, cwd=folder) for extra in ([], ["-p", "no:zero3"])]
        for _ in range(25)
    ]
delay = 1000 * statistics.median(installed - absent for installed, absent in pairs)
without = 1000 * statistics.median(absent for _, absent in pairs)
print(f"pytest alone: {without:.0f} ms; the plugin adds {delay:.0f} ms (target: 30 or less)")
sys.exit(delay > 30)
