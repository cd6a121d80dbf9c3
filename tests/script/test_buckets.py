"""A gradient that overflows the real run's bucket overflows the tiny run's."""

import json

import pytest

from pytest_zero3.script.rank.buckets import scaled
from tests.cli.test_run import run
from tests.nightly import nightly

#: The real and the tiny size of an embedding, a projection and a norm.
SIZES = [(131_000_000, 2680), (16_800_000, 1600), (4096, 40)]


@pytest.mark.parametrize("bucket", [1000, 10_000, 16_800_000, 131_000_000, 500_000_000])
def test_the_same_gradients_overflow(bucket):
    small = scaled(bucket, SIZES)
    assert [tiny > small for _, tiny in SIZES] == [real > bucket for real, _ in SIZES]


def test_a_gradient_that_just_fills_the_real_bucket_fills_the_tiny_one():
    narrow_mlp = (45_000_000, 1480)
    assert scaled(16_800_000, [*SIZES, narrow_mlp]) == 1600


@nightly
@pytest.mark.parametrize(
    ("dtype", "bucket", "status"), [("bf16", 10_000, 1), (None, 10_000, 0), ("bf16", 2e8, 0)]
)
def test_a_bug_of_large_gradients_and_both_its_fixes(tmp_path, dtype, bucket, status):
    zero = {"stage": 1, "reduce_bucket_size": bucket}
    config = {"train_batch_size": "auto", "communication_data_type": dtype}
    (tmp_path / "ds.json").write_text(json.dumps(config | {"zero_optimization": zero}))
    found, text = run(tmp_path, "--tiny", "--config=ds.json", "--stack=2025-10")
    assert (found, "remove communication_data_type" in text) == (status, bool(status))


TOTALS = """
import deepspeed, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-{}")
config = dict(train_batch_size=2, zero_optimization=dict(stage=3))
optimizer = torch.optim.AdamW(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
share = engine.zero_max_reuse_distance() / sum(each.ds_numel for each in model.parameters())
print("found", len(engine.optimizer.fp16_groups), f"{{min(share, 1):.1f}}")
"""


@pytest.mark.parametrize(
    ("size", "found"), [("5b", "3 0.2"), pytest.param("0.5b", "1 1.0", marks=nightly)]
)
def test_a_twin_has_the_real_models_sub_groups_and_reuse_distance(tmp_path, size, found):
    _, text = run(tmp_path, "--tiny", "HF_HUB_OFFLINE=1", "train.py", script=TOTALS.format(size))
    assert f"found {found}" in text
