"""The one test that ``zero3 bisect --script`` runs. `probe` gives it the script's command line."""

from __future__ import annotations

import json
import os
from pathlib import Path

import pytest

from pytest_zero3.errors import Zero3Error
from pytest_zero3.zero_launch import ZeroLaunch


def test_script(zero_launch: ZeroLaunch, tmp_path: Path) -> None:
    order = json.loads(os.environ["ZERO3_SCRIPT"])
    result = zero_launch(*order["argv"], **order["options"], check=False)
    assert result._writes
    # The next probe must not resume from this one's checkpoints.
    result._writes.set_aside("", tmp_path)
    if result._was_refused:
        pytest.skip(str(result.failure))
    if result.failure:
        pytest.fail(result.failure, pytrace=False)
    if result.saved:  # The fault may be a crash, in a script that saves nothing.
        try:
            result.assert_sound()
        except Zero3Error as no_verdict:
            pytest.skip(str(no_verdict))
