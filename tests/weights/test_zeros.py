"""``--values``: stretches of zeros and failed checksums, and the zeros that are no fault."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import prune

from tests.weights.helpers import codes, llama, lora, moved, only


def wide():
    return moved(llama(hidden_size=64, intermediate_size=176, vocab_size=203))


def blank(file, start, stop):
    content = bytearray(file.read_bytes())
    start, stop = (int(share * len(content)) // 4 * 4 for share in (start, stop))
    content[start:stop] = bytes(stop - start)
    file.write_bytes(content)


@pytest.mark.parametrize(("start", "stop"), [(0.5, 1), (0.9, 1), (0.3, 0.31), (0.1, 0.7)])
def test_a_hole_in_a_safetensors_file(tmp_path, start, stop):
    wide().save_pretrained(tmp_path)
    blank(tmp_path / "model.safetensors", start, stop)
    assert codes(tmp_path) == []
    assert codes(tmp_path, values=True) == ["zero-filled"]


@pytest.mark.parametrize(("rank", "size"), [(0, 2), (1, 2), (2, 3), (5, 8)])
def test_one_ranks_share_of_each_tensor(rank, size):
    state = wide().state_dict()
    for tensor in state.values():
        share = -(-tensor.numel() // size)
        tensor.view(-1)[rank * share : (rank + 1) * share] = 0
    assert "model.embed_tokens.weight" in only(state, values=True).keys


def test_a_projection_that_is_all_zero():
    state = wide().state_dict()
    state["model.layers.0.self_attn.k_proj.weight"].zero_()
    assert only(state, values=True).keys == ("model.layers.0.self_attn.k_proj.weight",)
    assert codes(state, state, values=True) == [], "a reference vouches for it"


def heads(module):
    module.weight.data[:, 16:48] = 0


def two_of_four(module):
    groups = module.weight.data.view(-1, 4)
    groups.scatter_(1, groups.abs().argsort()[:, :2], 0)


@pytest.mark.parametrize(
    "cut",
    [
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
        lambda module: prune.l1_unstructured(module, "weight", 0.99),
        lambda module: prune.ln_structured(module, "weight", 0.5, n=2, dim=0),
        lambda module: prune.ln_structured(module, "weight", 0.9, n=2, dim=0),
        lambda module: prune.ln_structured(module, "weight", 0.5, n=2, dim=1),
        heads,
        two_of_four,
    ],
)
def test_pruned_weights_raise_no_alarm(cut):
    model = wide()
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            cut(module)
            if prune.is_pruned(module):
                prune.remove(module, "weight")
    assert codes(model.state_dict(), values=True) == []


def test_zeros_by_design_raise_no_alarm():
    model = llama(hidden_size=64, vocab_size=203, attention_bias=True, pad_token_id=0)
    state = model.state_dict()
    for key in ("model.embed_tokens.weight", "lm_head.weight"):  # a padded vocabulary
        state[key][150:] = 0
    for key in ("self_attn.o_proj", "mlp.down_proj"):  # a layer added as the identity
        state[f"model.layers.1.{key}.weight"].zero_()
    assert codes({**state, "causal": torch.ones(64, 64).tril()}, values=True) == []
    assert codes(lora(wide(), r=8).state_dict(), values=True) == ["inert-adapter"]


def test_a_torch_file_whose_checksum_fails(tmp_path):
    torch.save({"bias": torch.randn(4096)}, file := tmp_path / "model.pt")
    assert codes(file, values=True) == []
    blank(file, 0.5, 0.51)
    assert codes(file) == []
    assert "failed checksum" in only(file, values=True).found


def test_a_torch_file_saved_without_checksums_is_sound(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.randn(64, 64), "steps": range(3)}, tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert codes(tmp_path, values=True) == []


def test_a_stretch_is_followed_across_chunks(tmp_path):
    weight = torch.randn(1500, 1000)
    weight.view(-1)[(1 << 20) - 300 : (1 << 20) + 300] = 0
    save_file({"w": weight}, tmp_path / "w.safetensors")
    assert "1,048,276 to 1,048,876" in only(tmp_path, values=True).found
