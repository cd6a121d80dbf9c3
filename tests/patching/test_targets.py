"""Every registered patch finds its target.

On other versions: ``zero3 matrix -- tests/patching/test_targets.py``.
"""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest

from pytest_zero3.patching.apply import has_target
from pytest_zero3.patching.registry import PATCHES

# bitsandbytes asks the Hub for a kernel when it is imported.
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_finds_its_targets_unless_its_versions_exclude_these(name):
    patch = PATCHES[name]
    places = [each.split(":") for each in (*patch.targets, *patch.uses)]
    installed = [place for place in places if find_spec(place[0].partition(".")[0])]
    if not installed:
        pytest.skip("none of its libraries is installed")
    missing = [
        f"{module}:{attribute}"
        for module, attribute in (installed if patch.applies() else ())
        if not has_target(import_module(module), attribute)
    ]
    assert missing == []
