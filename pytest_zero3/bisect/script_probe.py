"""The one test that ``zero3 bisect --script`` runs. `probe` gives it the script's command line."""

from __future__ import annotations

import json
import os
from pathlib import Path

from pytest_zero3.zero_launch import ZeroLaunch


def test_script(zero_launch: ZeroLaunch, tmp_path: Path) -> None:
    script, *args = json.loads(os.environ["ZERO3_SCRIPT"])
    zero_launch(script, *(arg.replace("{tmp}", str(tmp_path)) for arg in args), check=True)
