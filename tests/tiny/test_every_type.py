"""``tiny_model`` and its inputs, beyond text. TEST_ALL=1 also tries every type that is swept."""

import warnings

import pytest
import torch

from pytest_zero3.errors import Zero3Error
from pytest_zero3.suite.sweeps.registries import architectures
from pytest_zero3.tiny.data import default_loss
from pytest_zero3.tiny.models import build_model
from tests.nightly import nightly

#: Each type, with its head and a part that only its images, its sound or its experts reach.
PARTS = {
    "qwen2_5_vl": (None, "visual.patch_embed"),
    "llava": (None, "vision_tower"),
    "gemma3": (None, "mm_input_projection"),
    "gemma4": (None, "vision_tower"),
    "deepseek_v3": (None, "experts"),
    "whisper": ("speech-seq2seq", "encoder.conv1"),
    "wav2vec2": ("ctc", "feature_extractor"),
    "clip": (None, "vision_model"),
    "vit": (None, "patch_embeddings"),
    "resnet": ("image-classifier", "embedder"),
}


def reached(model):
    loss = default_loss(model)
    loss.backward()
    assert loss.isfinite()
    return [k for k, v in model.named_parameters() if v.grad is not None and v.grad.any()]


@pytest.mark.parametrize("kind", PARTS)
def test_it_is_small_and_its_inputs_reach_every_modality(kind):
    head, part = PARTS[kind]
    model = build_model(kind, head=head)
    assert model.num_parameters() < 1_000_000
    assert any(part in name for name in reached(model))


@pytest.mark.parametrize(
    ("kind", "setting", "kinds"),
    [
        ("gemma3_text", "layer_types", {"sliding_attention", "full_attention"}),
        ("qwen3_next", "layer_types", {"linear_attention", "full_attention"}),
        ("jamba", "layers_num_experts", {1, 3}),
    ],
)
def test_a_hybrid_has_one_layer_of_each_kind(kind, setting, kinds):
    assert sorted(getattr(build_model(kind).config, setting)) == sorted(kinds)


def test_the_users_own_layers_win():
    assert len(build_model("qwen3_next", num_hidden_layers=5).config.layer_types) == 5
    sliding = build_model("qwen2", use_sliding_window=True, max_window_layers=1)
    assert sliding.config.layer_types == ["full_attention", "sliding_attention"]


def test_a_subclass_that_passes_its_arguments_on_is_fed_like_its_parent():
    model, seen = build_model("llama"), []

    class Mine(type(model)):
        def forward(self, **batch):
            seen.extend(batch)
            return super().forward(**batch)

    assert reached(Mine(model.config))
    assert seen == ["input_ids", "labels"]


def test_a_model_that_takes_no_usual_image_says_so():
    def refuse(*_):
        raise ValueError("not this one")

    def choosy(kind, part):
        model = build_model(kind)

        class Choosy(type(model)):
            def __init__(self, config):
                super().__init__(config)
                self.get_submodule(part).register_forward_pre_hook(refuse)

        return Choosy(model.config)

    with pytest.warns(UserWarning, match="text alone.*not this one"):
        assert reached(choosy("llava", "model.vision_tower"))
    with pytest.raises(Zero3Error, match=r"found no input.*pass loss="):
        default_loss(choosy("vit", "embeddings"))


@nightly
def test_nearly_every_type_builds_small_and_runs():
    types, failed, text_alone = architectures(), [], []
    for kind, head in types.items():
        try:
            with torch.device("meta"):
                assert build_model(kind, head=head).num_parameters() < 1_000_000
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert reached(build_model(kind, head=head))
            text_alone += [kind] * any("text alone" in str(each.message) for each in caught)
        except Exception:
            failed.append(kind)
    print(f"{len(types)} types; failed: {failed}; fed text alone: {text_alone}")
    assert len(failed) <= 0.05 * len(types)
