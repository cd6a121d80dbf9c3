"""Settings for the types whose constraints no general rule meets."""

from __future__ import annotations

from typing import Any

from pytest_zero3.tiny.sizes import EVEN_WIDTH

_FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_STACKED_FRAMES = {"intermediate_size": 4 * EVEN_WIDTH}
_MARKERS = {"<image>": 66, "<|extra_200|>": 65, "<|visual token 000000|>": 64, "IMGIMGAZ": 63}

#: What a type's config needs before its defaults describe a model at all.
REQUIRED: dict[str, dict[str, Any]] = {
    "chameleon": {"vocabulary_map": _MARKERS},
    "emu3": {"vocabulary_map": _MARKERS},
    "blip-2": {"image_token_index": 66},
    "instructblip": {"image_token_index": 66},
    "instructblipvideo": {"video_token_index": 66},
    "reformer": {"is_decoder": True},
    "xmod": {"default_language": "en_XX"},
}

#: Laid over the tiny values of a config of this type, also where it is nested in another.
QUIRKS: dict[str, dict[str, Any]] = {
    "apertus1p5": {
        "image_token_offset": 67,
        "audio_token_offset": 131,
        "text_config": {"vocab_size": 201},
    },
    "bamba": {"attn_layer_indices": [1]},
    "ernie4_5_vl_moe_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "blt": {"num_hidden_layers": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "moshi_depth": {"ffn_dim": 48},
    "moshi": {"ffn_dim": 48},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "step3p5": {"sliding_window": 128},
    "vision-encoder-decoder": {"pad_token_id": 0},
    "voxtral_encoder": _STACKED_FRAMES,
    "glmasr_encoder": _STACKED_FRAMES,
    "granite_speech_encoder": {"hidden_dim": EVEN_WIDTH},
    "granite_speech_plus_encoder": {"hidden_dim": EVEN_WIDTH},
    "llama4_vision_model": {"intermediate_size": 4 * EVEN_WIDTH},
    "mllama_vision_model": {
        "vision_output_dim": 2 * EVEN_WIDTH,
        "intermediate_layers_indices": [0],
    },
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffllama": _FOUR_HEADS,
    "emu3_vqgan": {"hidden_size": 32, "num_attention_heads": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "num_hidden_layers": 2,
        "index_compression": 4,
        "kv_source_layers": [0, 1],
        "index_layers": [1],
        "mlp_only_layers": [0],
    },
    "led": {"attention_window": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": _FOUR_HEADS,
    "mistral4": {"head_dim": 16},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_shape": [1, 7], "axial_pos_embds_dim": [8, EVEN_WIDTH - 8]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}
