import os
import time

import pytest

from pytest_zero3 import Zero3Error
from pytest_zero3.adapt.guard import protect
from pytest_zero3.adapt.plan import STAMP, Plan

FILES = ("model/model.safetensors", "run/step9/mp_rank_00_model_states.pt")


@pytest.fixture
def plan(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    return Plan("", started=time.time_ns(), tiny=True)


@pytest.mark.parametrize("name", [*FILES, "model", "model/tokenizer.json", "run", "run/latest"])
def test_real_weights_are_kept_and_an_earlier_tiny_runs_are_not(plan, tmp_path, name):
    with pytest.raises(Zero3Error, match="was there before"):
        protect(plan, str(tmp_path / name))
    for file in FILES:
        os.utime(tmp_path / file, ns=(0, 10**9 + STAMP))
    protect(plan, str(tmp_path / name))
