"""Quantized checkpoints: a packed weight is excused its name and shape, and nothing else is.

bitsandbytes writes its own in test_models.py. The other quantizers need a GPU, so their layouts
are made here, with the names, dtypes and shapes that their published models have.
"""

import pytest
import torch
from safetensors.torch import save_file

from pytest_zero3.tiny.models import build_model
from pytest_zero3.weights import assert_same_weights
from tests.weights.helpers import codes, llama, only, rewrite

FILE = "model.safetensors"
UP = "model.layers.1.mlp.up_proj"


def ints(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype)


#: Each method's config, its payload's name, and its tensors for a weight of `rows` by `columns`.
LAYOUTS = {
    "fp8": (
        {"quant_method": "fp8"},
        "weight",
        lambda r, c: {
            "weight": torch.ones(r, c).to(torch.float8_e4m3fn),
            "weight_scale_inv": torch.ones(1, 1),
        },
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4},
        "qweight",
        lambda r, c: {
            "qweight": ints(c // 8, r),
            "qzeros": ints(1, r // 8),
            "scales": torch.ones(1, r),
            "g_idx": ints(c),
        },
    ),
    "compressed-tensors": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"0": {"weights": {"num_bits": 4}}},
        },
        "weight_packed",
        lambda r, c: {
            "weight_packed": ints(r, c // 8),
            "weight_scale": torch.ones(r, 1),
            "weight_shape": torch.tensor([r, c]),
        },
    ),
}


def quantized(folder, method, model=None):
    settings, payload, pack = LAYOUTS[method]

    def change(state):
        for key in [key for key in state if key.endswith("_proj.weight")]:
            packed = pack(*state.pop(key).shape)
            state.update({key.removesuffix("weight") + name: packed[name] for name in packed})

    (model or llama(intermediate_size=32)).save_pretrained(folder)
    rewrite(folder / FILE, change)
    rewrite(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return f"{UP}.{payload}"


@pytest.mark.parametrize("method", LAYOUTS)
def test_it_is_sound_and_each_of_its_tensors_matters(tmp_path, method):
    from safetensors.torch import load

    quantized(tmp_path, method)
    assert codes(tmp_path, values=True, strict=True) == []
    state = load((tmp_path / FILE).read_bytes())
    for key in [key for key in state if ".layers." not in key or key.startswith(UP)]:
        save_file({name: state[name] for name in state if name != key}, tmp_path / FILE)
        assert (only(tmp_path).code, only(tmp_path).keys) == ("missing-keys", (key,))


@pytest.mark.parametrize("method", LAYOUTS)
@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda t: t.flatten()[:0], "empty-tensors"),
        (lambda t: t.flatten()[: t.numel() // 2], "partial-tensors"),
    ],
)
def test_a_payload_that_is_a_placeholder_or_a_partition(tmp_path, method, change, code):
    key = quantized(tmp_path, method)
    rewrite(tmp_path / FILE, lambda state: state.update({key: change(state[key]).clone()}))
    assert (only(tmp_path).code, only(tmp_path).keys) == (code, (key,))


@pytest.mark.parametrize("method", ["fp8", "gptq"])
def test_packed_experts_are_counted(tmp_path, method):
    quantized(tmp_path, method, build_model("qwen3_moe"))
    assert codes(tmp_path, strict=True) == []
    rewrite(tmp_path / FILE, lambda s: [s.pop(k) for k in list(s) if "1.mlp.experts.2.up" in k])
    assert only(tmp_path).keys == ("model.layers.1.mlp.experts.2.up_proj.weight",)


def test_fused_experts_packed_in_blocks(tmp_path):
    def pack(state):
        for key in [key for key in state if key.endswith("_proj")]:
            experts, columns, rows = state.pop(key).shape
            state[f"{key}_blocks"] = ints(experts, rows, 1, columns // 2, dtype=torch.uint8)
            state[f"{key}_scales"] = ints(experts, rows, 1, dtype=torch.uint8)

    build_model("gpt_oss").save_pretrained(tmp_path)
    rewrite(tmp_path / FILE, pack)
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    rewrite(tmp_path / "config.json", lambda config: config.update(settings))
    assert codes(tmp_path, strict=True) == []
    key = "model.layers.0.mlp.experts.down_proj_blocks"
    rewrite(tmp_path / FILE, lambda state: state.update({key: ints(0, dtype=torch.uint8)}))
    assert (only(tmp_path).code, only(tmp_path).keys) == ("empty-tensors", (key,))


@pytest.mark.parametrize("name", ["fp4.safetensors", "fp4.pt"])
def test_four_bit_floats_are_compared(tmp_path, name):
    def state(first):
        return {"w": torch.arange(first, first + 8, dtype=torch.uint8).view(2, 4).view(dtype)}

    dtype = torch.float4_e2m1fn_x2
    (save_file if name.endswith("safetensors") else torch.save)(state(0), tmp_path / name)
    assert codes(tmp_path / name, values=True) == []
    assert_same_weights(tmp_path / name, state(0))
    assert_same_weights(tmp_path / name, tmp_path / name)
    assert codes(tmp_path / name, state(1)) == ["wrong-values"]
