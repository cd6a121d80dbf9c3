"""Which pipeline stands in, and how its configs are cut down."""

import pytest

from pytest_zero3.tiny.denoisers import shrink_denoiser, widened
from pytest_zero3.tiny.pipelines import classes_in, pipeline_of

FLUX = {
    **{"num_layers": 19, "num_attention_heads": 24, "attention_head_dim": 128, "in_channels": 64},
    **{"joint_attention_dim": 4096, "pooled_projection_dim": 768, "axes_dims_rope": (16, 56, 56)},
}


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("black-forest-labs/FLUX.1-dev", "FluxPipeline"),
        ("black-forest-labs/FLUX.2-klein-4B", "Flux2KleinPipeline"),
        ("stabilityai/stable-diffusion-3.5-large", "StableDiffusion3Pipeline"),
        ("/models/sdxl-base", "StableDiffusionXLPipeline"),
        ("stabilityai/stable-diffusion-2-1", "StableDiffusionPipeline"),
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "WanPipeline"),
        ("/home/wang/model", None),
    ],
)
def test_a_name_tells_the_pipeline(name, cls):
    assert getattr(pipeline_of(name), "cls", None) == cls


def test_the_scripts_classes_count_before_the_name_and_its_comments_not_at_all():
    source = "# Not for Flux.\nfrom diffusers import StableDiffusionXLPipeline"
    assert pipeline_of(classes_in(source), "acme/sd3").cls == "StableDiffusionXLPipeline"


def test_a_transformer_keeps_its_latents_and_the_size_of_a_head():
    small = shrink_denoiser(FLUX, 40, {"pooled_projection_dim": 2})
    changed = {name: value for name, value in small.items() if value != FLUX[name]}
    assert changed == {
        **{"num_layers": 2, "num_attention_heads": 1},
        **{"joint_attention_dim": 40, "pooled_projection_dim": 80},
    }


def test_a_model_made_from_a_twin_gets_the_real_widths_and_keeps_its_own_settings():
    small = shrink_denoiser(FLUX, 40, {})
    own = small | {"in_channels": 128, "conditioning_channels": 3}
    changes = {"in_channels": 128, "conditioning_channels": 3}
    assert widened(own, FLUX, small, is_deep=True) == FLUX | changes
    assert widened(own, FLUX, small, is_deep=False) == FLUX | changes | {"num_layers": 2}
