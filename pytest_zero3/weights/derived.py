"""What some adapters save that is no tensor of the model, computed here from its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.peft_names import PROMPT, PROMPT_ENCODER, rank_axis

if TYPE_CHECKING:
    from torch import Tensor


def derive(
    adapter: str, config: Any, modules: dict[str, Any], tensors: dict[str, Tensor]
) -> frozenset[str]:
    """Change an adapter's tensors to those that it saves. Returns the keys that were computed."""
    for name, module in modules.items():  # SHiRA keeps its mask outside the state dict.
        if adapter in getattr(module, "__dict__", {}).get("shira_indices", ()):
            tensors[f"{name}.shira_indices"] = module.shira_indices[adapter].cpu()
    if config.peft_type == "ADALORA":
        _prune(adapter, config.rank_pattern or {}, tensors)
    if getattr(config, "save_only_topk_weights", False):
        return _top_k(config, tensors)
    return frozenset()


def _prune(adapter: str, pattern: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """AdaLoRA saves only the ranks that it has kept."""
    import torch

    kept = {
        name.removesuffix(f".{adapter}").removesuffix(".lora_E"): pattern[name] for name in pattern
    }
    for key, tensor in tensors.items():
        layer = key.rpartition(".")[0]
        mask = kept.get(layer, kept.get(layer.removeprefix("base_model.model.")))
        axis = rank_axis(key)
        if axis is not None and isinstance(mask, list) and len(mask) == tensor.shape[axis]:
            tensors[key] = tensor.index_select(axis, torch.tensor(mask).nonzero().view(-1))


def _top_k(config: Any, tensors: dict[str, Tensor]) -> frozenset[str]:
    """VB-LoRA can save each layer's largest weights alone, less the last, which they imply."""
    import torch

    narrow = ((torch.uint8, 2**8), (torch.int16, 2**15), (torch.int32, 2**31))
    dtype = next((each for each, limit in narrow if config.num_vectors < limit), torch.int64)
    computed = []
    for key in [key for key in tensors if "vblora_logits" in key]:
        logits, indices = tensors.pop(key).topk(config.topk)
        computed.append(f"{key}_topk_weights")
        tensors[f"{key}_topk_indices"] = indices.to(dtype)
        tensors[computed[-1]] = logits.softmax(-1)[..., :-1].contiguous()
    return frozenset(computed)


def prompt_tensors(
    adapter: str, modules: dict[str, Any], state: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], frozenset[str]]:
    """A prompt encoder's output under its saved names, and which of those were computed."""
    import torch

    home = f"{PROMPT_ENCODER}.{adapter}"
    own = {key[len(home) + 1 :]: state[key] for key in state if key.startswith(f"{home}.")}
    tensors = {key: own[key] for key in own if key.startswith("prefix_task_")}
    # A cartridge has its prompt in two pieces.
    names = ("embedding.weight", "frozen_embedding", "trainable_embedding")
    if not (pieces := [own[name] for name in names if name in own]):
        return tensors, frozenset()
    prompt = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    if (delta := own.get("delta_embedding.weight")) is not None:  # CPT bounds each token's change.
        bound = modules[home].get_epsilon()[:, None]
        scale = bound / delta.norm(dim=1, keepdim=True).clamp(min=bound)
        return {PROMPT: prompt + delta * scale.to(delta.dtype)}, frozenset({PROMPT})
    # The live layers cannot be called: that would run DeepSpeed's hooks.
    layers = [
        (name[len(home) + 1 :], layer)
        for name, layer in modules.items()
        if re.match(rf"{re.escape(home)}\.(lstm_head|(mlp_head|transform)\.\d+)$", name)
    ]
    for name, layer in layers:
        if isinstance(layer, torch.nn.LSTM):
            start = prompt.new_zeros(2 * layer.num_layers, 1, layer.hidden_size)
            flat = [own[f"{name}.{key}"] for key, _ in layer.named_parameters()]
            options = (True, layer.num_layers, 0.0, False, True, True)
            prompt = torch.lstm(prompt[None], (start, start), flat, *options)[0][0]
        elif isinstance(layer, torch.nn.Linear):
            prompt = torch.addmm(own[f"{name}.bias"], prompt, own[f"{name}.weight"].T)
        else:
            prompt = layer.forward(prompt)
    tensors[PROMPT] = prompt
    return tensors, frozenset({PROMPT} if layers else ())
