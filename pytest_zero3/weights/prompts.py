"""What a prompt-learning adapter saves: its encoder's output, computed here from the weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.peft_names import PROMPT, PROMPT_ENCODER

if TYPE_CHECKING:
    from torch import Tensor


def prompt_tensors(
    adapter: str, modules: dict[str, Any], state: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], frozenset[str]]:
    """Return the tensors under their saved names, and which of them were computed."""
    import torch

    home = f"{PROMPT_ENCODER}.{adapter}"
    own = {key[len(home) + 1 :]: state[key] for key in state if key.startswith(f"{home}.")}
    tensors = {key: own[key] for key in own if key.startswith("prefix_task_")}
    if "embedding.weight" not in own:
        return tensors, frozenset()
    prompt = own["embedding.weight"]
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
