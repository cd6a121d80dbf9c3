"""Each report on the versions that it names: ``pytest examples``. This builds five old stacks."""

from pathlib import Path

import pytest

from pytest_zero3 import WeightsError

pytestmark = pytest.mark.zero(stage=3, world_size=2)


@pytest.fixture
def replay(zero_launch):
    def run(report, config, *args, **models):
        folder = Path(__file__).with_name(report)
        options = {"config": config, "versions": "versions.txt", "tiny": True, "models": models}
        return zero_launch("train.py", *args, "{tmp}", cwd=folder, **options)

    return run


GEMMA = {"google/gemma-3-4b-it": "gemma3"}


def test_the_reporters_config_leaves_an_adapter_of_40_bytes(replay):
    result = replay("adapter-of-40-bytes", "reporter.json", "--output", **GEMMA)
    with pytest.raises(WeightsError, match="no-tensors"):
        result.assert_sound()
    assert {each.path.stat().st_size for each in result.saved if each.findings} == {40}


def test_the_maintainers_config_hides_it(replay):
    replay("adapter-of-40-bytes", "maintainer.yaml", "--output", **GEMMA).assert_sound()


def test_modules_to_save_are_empty(replay):
    phi = {"microsoft/Phi-4-mini-instruct": "phi3"}
    with pytest.raises(WeightsError, match=r"(?s)empty-tensors.*lm_head.*embed_tokens"):
        replay("modules-to-save", "accelerate.yaml", **phi).assert_sound()


def test_lora_weights_look_empty(replay):
    qwen = {"Qwen/Qwen2.5-1.5B-Instruct": "qwen2"}
    assert "shapes: {(0,)}" in replay("lora-looks-empty", "accelerate.yaml", **qwen).stdout


def test_fabric_counts_no_parameters(replay):
    result = replay("fabric-counts-zero", "deepspeed.json")
    assert "counted: 0\n" in result.stdout
    result.assert_sound()


def test_gpt2_loses_a_key(replay):
    with pytest.raises(WeightsError, match=r"(?s)missing-keys.*lm_head\.weight"):
        replay("gpt2-keys-missing", "ds_config.json").assert_sound()
