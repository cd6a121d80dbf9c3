"""Every architecture that can be built tiny. CI takes a seeded sample, and TEST_ALL=1 all."""

import os
import random
from dataclasses import replace

import pytest
import torch
import transformers

from pytest_zero3.suite.sweeps.registries import architectures
from pytest_zero3.tiny.models import build_model
from pytest_zero3.weights import assert_same_weights, check_weights, read_weights, snapshot
from pytest_zero3.weights.base import Spec
from tests.weights.helpers import moved, rewrite

pytestmark = pytest.mark.filterwarnings("ignore")

HEADS = architectures()
TYPES = list(HEADS)
#: Each is renamed, fused, tied or left partly unsaved in a way of its own.
ALWAYS = ["exaone", "gemma3", "gpt_neox", "marian", "mixtral", "t5"]
SAMPLE = TYPES if os.environ.get("TEST_ALL") else [*ALWAYS, *random.Random(0).sample(TYPES, 6)]


def small(kind):
    try:
        with torch.device("meta"):
            size = build_model(kind, head=HEADS[kind]).num_parameters()
        if size < 5_000_000:
            return moved(build_model(kind, head=HEADS[kind]))
    except Exception as error:
        pytest.skip(f"tiny_model cannot build it: {error!r:.100}")
    pytest.skip(f"tiny_model gives it {size:,} parameters")


def loading_misses(model, folder, key):
    """Whether from_pretrained itself notices that this key is gone."""
    whole = (folder / "model.safetensors").read_bytes()
    rewrite(folder / "model.safetensors", lambda state: state.pop(key))
    info = type(model).from_pretrained(folder, output_loading_info=True)[1]
    (folder / "model.safetensors").write_bytes(whole)
    return bool(info["missing_keys"])


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_save_is_sound_and_each_needed_tensor_matters(kind, tmp_path):
    transformers.logging.disable_progress_bar()
    model = small(kind)
    model.save_pretrained(tmp_path)
    if findings := check_weights(tmp_path, values=True, strict=True):
        # Broken is right for a save that transformers itself cannot load back.
        info = type(model).from_pretrained(tmp_path, output_loading_info=True)[1]
        assert [each.code for each in findings] == ["missing-keys"]
        assert len(findings[0].keys) >= len(info["missing_keys"]) - 1 > 0
        pytest.xfail("transformers does not load all that it saves of this type")
    truth = snapshot(model)
    assert_same_weights(tmp_path, truth)
    assert_same_weights(model.state_dict(), tmp_path)

    saved = read_weights(tmp_path)
    for key, spec in saved.specs.items():
        others = {name: each for name, each in saved.specs.items() if name != key}
        if not check_weights(replace(saved, specs=others)):
            assert key.endswith("masked_spec_embed") or not loading_misses(model, tmp_path, key)
            continue
        if spec.numel > 1:
            axis = next(axis for axis, size in enumerate(spec.shape) if size > 1)
            cut = tuple(size // 2 if n == axis else size for n, size in enumerate(spec.shape))
            findings = check_weights(replace(saved, specs={**others, key: Spec(cut, spec.dtype)}))
            assert [each.keys for each in findings] == [(key,)]

    # One wrong value, in the largest tensor and in a random one, shows through any conversion.
    floats = [key for key, spec in saved.specs.items() if "float" in spec.dtype and spec.numel]
    for key in (max(floats, key=lambda k: saved.specs[k].numel), random.Random(0).choice(floats)):
        wrong = saved[key]
        wrong.view(-1)[0] += 1
        tensors = {**saved, key: wrong}
        assert check_weights(replace(saved, load=tensors.__getitem__), truth)
