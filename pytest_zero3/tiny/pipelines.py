"""The parts of diffusers' pipelines, as they are published, and which pipeline a script means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Part(NamedTuple):
    """A class of diffusers, and where its published config differs from the class's defaults."""

    cls: str
    settings: Mapping[str, Any] = {}


class Encoder(NamedTuple):
    """A text encoder: its class and model type in transformers."""

    cls: str
    kind: str
    #: For a pipeline that reads the states of layers far down.
    layers: int | None = None
    tokenizer: str = "PreTrainedTokenizerFast"
    #: For the pipeline's kin that edit images.
    processor: str | None = None


@dataclass(frozen=True)
class Pipeline:
    cls: str
    #: Fits its classes in a script, and the names under which it is published.
    sign: str
    parts: Mapping[str, Part]
    encoders: tuple[Encoder, ...]
    #: The denoiser's settings that hold the states of several encoders or layers, and how many.
    joined: Mapping[str, int] = field(default_factory=dict)

    @property
    def named_encoders(self) -> dict[str, Encoder]:
        """By the ending that each has in common with its tokenizer, as in ``text_encoder_2``."""
        return {f"_{n}" if n > 1 else "": each for n, each in enumerate(self.encoders, 1)}


def _vae(latents: int, scale: float, shift: float | None = None) -> Part:
    settings = {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "latent_channels": latents,
        "scaling_factor": scale,
    }
    return Part("AutoencoderKL", settings | ({} if shift is None else {"shift_factor": shift}))


def _transformer(cls: str, vae: Part, scheduler: Part | None = None, **settings: Any) -> Any:
    return {"transformer": Part(cls, settings), "vae": vae, "scheduler": scheduler or _FLOW}


_CLIP = Encoder("CLIPTextModel", "clip_text_model")
_PROJECTED = Encoder("CLIPTextModelWithProjection", "clip_text_model")
_T5, _GEMMA = Encoder("T5EncoderModel", "t5"), Encoder("Gemma2Model", "gemma2")
_FLOW = Part("FlowMatchEulerDiscreteScheduler")
_SHIFTING = Part(_FLOW.cls, {"use_dynamic_shifting": True})
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_DDIM = Part("DDIMScheduler", _BETAS | {"steps_offset": 1, "clip_sample": False})
_FLUX_VAE = _vae(16, 0.3611, 0.1159)
_XL = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [5, 10, 20],
    "transformer_layers_per_block": [1, 2, 10],
    "use_linear_projection": True,
    "cross_attention_dim": 2048,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
    "sample_size": 128,
}
_SD = {"cross_attention_dim": 768, "sample_size": 64}
_SD3: dict[str, Any] = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536}
_FLUX_2 = _transformer("Flux2Transformer2DModel", Part("AutoencoderKLFlux2"), _SHIFTING)
_DPM = Part("DPMSolverMultistepScheduler")

#: The first whose sign fits is taken.
PIPELINES = (
    Pipeline(
        "Flux2KleinPipeline",
        r"flux.?2.?klein",
        _FLUX_2,
        (Encoder("Qwen3ForCausalLM", "qwen3", 31),),
        {"joint_attention_dim": 3},
    ),
    Pipeline(
        "Flux2Pipeline",
        r"flux.?2",
        _FLUX_2,
        (Encoder("Mistral3ForConditionalGeneration", "mistral3", 31, "PixtralProcessor"),),
        {"joint_attention_dim": 3},
    ),
    Pipeline(
        "FluxPipeline",
        r"flux",
        _transformer("FluxTransformer2DModel", _FLUX_VAE, _SHIFTING, guidance_embeds=True),
        (_CLIP, _T5),
    ),
    Pipeline(
        "StableDiffusion3Pipeline",
        r"stable.?diffusion.?3|\bsd3",
        _transformer("SD3Transformer2DModel", _vae(16, 1.5305, 0.0609), **_SD3),
        (_PROJECTED, _PROJECTED, _T5),
        {"pooled_projection_dim": 2},
    ),
    Pipeline(
        "QwenImagePipeline",
        r"qwen.?image",
        _transformer("QwenImageTransformer2DModel", Part("AutoencoderKLQwenImage"), _SHIFTING),
        (
            Encoder(
                "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", processor="Qwen2_5_VLProcessor"
            ),
        ),
    ),
    Pipeline(
        "ZImagePipeline",
        r"\bz.?image",
        _transformer("ZImageTransformer2DModel", _FLUX_VAE),
        (Encoder("Qwen3Model", "qwen3"),),
    ),
    Pipeline(
        "SanaPipeline",
        r"\bsana",
        _transformer("SanaTransformer2DModel", Part("AutoencoderDC"), _DPM),
        (_GEMMA,),
    ),
    Pipeline(
        "Lumina2Pipeline",
        r"lumina(2|.image.2)",
        _transformer("Lumina2Transformer2DModel", _FLUX_VAE, cap_feat_dim=2304),
        (_GEMMA,),
    ),
    Pipeline(
        "CogView4Pipeline",
        r"cogview4",
        _transformer("CogView4Transformer2DModel", _vae(16, 1.0, 0.0), _SHIFTING),
        (Encoder("GlmModel", "glm"),),
    ),
    Pipeline(
        "PixArtAlphaPipeline",
        r"pixart",
        _transformer("PixArtTransformer2DModel", _vae(4, 0.18215), _DPM, caption_channels=4096),
        (_T5,),
    ),
    Pipeline(
        "WanPipeline",
        r"\bwan(\d|pipeline|transformer|image)",
        _transformer("WanTransformer3DModel", Part("AutoencoderKLWan")),
        (Encoder("UMT5EncoderModel", "umt5"),),
    ),
    Pipeline(
        "CogVideoXPipeline",
        r"cogvideox",
        _transformer(
            "CogVideoXTransformer3DModel",
            Part("AutoencoderKLCogVideoX"),
            Part("CogVideoXDDIMScheduler", {"prediction_type": "v_prediction"}),
        ),
        (_T5,),
    ),
    Pipeline(
        "StableDiffusionXLPipeline",
        r"stable.?diffusion.?xl|sdxl",
        {"unet": Part("UNet2DConditionModel", _XL), "vae": _vae(4, 0.13025), "scheduler": _DDIM},
        (_CLIP, _PROJECTED),
        {"cross_attention_dim": 2},
    ),
    Pipeline(
        "StableDiffusionPipeline",
        r"stable.?diffusion(?!safety)|\bsd.?v?[12]",
        {"unet": Part("UNet2DConditionModel", _SD), "vae": _vae(4, 0.18215), "scheduler": _DDIM},
        (_CLIP,),
    ),
)


def pipeline_of(*texts: str) -> Pipeline | None:
    """The one that the first of these texts to speak of any speaks of."""
    found = (each for text in texts for each in PIPELINES if re.search(each.sign, text.lower()))
    return next(found, None)


def classes_in(source: str) -> str:
    """Only these tell what a script trains. Its comments and prompts may speak of any model."""
    return " ".join(re.findall(r"\b[A-Z]\w+(?:Pipeline|[23]DModel)\b", source))
