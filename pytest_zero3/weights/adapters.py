"""What each adapter of a live peft model must look like on disk.

This is worked out from the model's structure, because peft's own saver is under test. Nothing
here imports peft: its classes have moved between releases, and its attribute names have not.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.weights.base import Damaged, Spec, Weights
from pytest_zero3.weights.formats.files import read_json
from pytest_zero3.weights.names import without_wrappers

if TYPE_CHECKING:
    from torch import Tensor

_CONTAINERS = {"ModuleDict", "ParameterDict", "BufferDict"}
# These save tensors that are not in the state dict, or under names of their own.
_UNFORESEEABLE = ("CARTRIDGE", "CPT", "FROD", "SHADOW", "SHIRA")
_EMBEDDINGS = ("embed_tokens", "lm_head")


def adapter_weights(model: Any, whole: Weights) -> dict[str, Weights]:
    """Each adapter's weights under their saved names; none for a model without adapters.

    The adapter that belongs at the top of a folder comes first.
    """
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        return {}
    modules = {
        without_wrappers(name): module
        for name, module in model.named_modules(remove_duplicate=False)
    }
    state = {without_wrappers(key): whole.load(key) for key in whole}
    per_rank = {without_wrappers(key): each for key, each in (whole.per_rank or {}).items()}
    # transformers' own add_adapter() has no PeftModel around it, but saves as if it had.
    prefix = "base_model.model." if vars(model).get("_hf_peft_config_loaded") else ""
    active = getattr(model, "active_adapter", None)
    adapters = {}
    for adapter in sorted(configs, key=lambda name: (name != "default", name != active)):
        config = configs[adapter]
        if config.peft_type in _UNFORESEEABLE:
            adapters[adapter] = Weights("adapter", {}, state.__getitem__)
            continue
        entries = [
            *_own_keys(adapter, modules, state),
            *_bias_keys(config, adapter, modules, state),
            *_embedding_keys(model, config, adapter, modules, state),
        ]
        tensors = {prefix + saved: state[live] for saved, live, _ in entries}
        required = {prefix + saved for saved, _, needed in entries if needed}
        computed: frozenset[str] = frozenset()
        if getattr(config, "is_prompt_learning", False):
            prompt, computed = _prompt(adapter, modules, state)
            tensors.update(prompt)
            required.update(prompt)
        adapters[adapter] = Weights(
            "adapter",
            {name: Spec.of(tensor) for name, tensor in tensors.items()},
            tensors.__getitem__,
            optional=frozenset(tensors.keys() - required),
            computed=computed,
            per_rank={
                prefix + saved: per_rank[live] for saved, live, _ in entries if live in per_rank
            },
            world_size=whole.world_size,
        )
    return adapters


def adapter_by_names(whole: Weights, adapter: str) -> Weights | None:
    """One adapter out of a peft model's state dict, such as a raw checkpoint, if it is in there.

    With no model to ask, this goes by key names, and lets any other tensor be saved or not.
    """
    name = re.escape(adapter)
    own = re.compile(
        rf"\.modules_to_save\.{name}(?=\.)"
        rf"|(\.lora_magnitude_vector)\.{name}(?:\.weight)?$"
        rf"|(\.(?:lora_\w+|ia3_l|trainable_tokens_delta))\.{name}(?=\.|$)"
    )
    required = {
        own.sub(lambda match: "".join(match.groups("")), key): key
        for key in whole
        if own.search(key)
    }
    if not required:
        return None
    sources = {**{key: key for key in whole if not own.search(key)}, **required}
    return Weights(
        "adapter",
        {key: whole.specs[source] for key, source in sources.items()},
        lambda key: whole.load(sources[key]),
        optional=frozenset(sources.keys() - required.keys()),
        world_size=whole.world_size,
    )


Entry = tuple[str, str, bool]
"""The saved name, the live name, and whether the adapter is incomplete without it."""


def _split(key: str, modules: dict[str, Any]) -> tuple[str, str, str, list[str]] | None:
    """Cut ``layer.lora_A.default.weight`` into owner, container, adapter and the rest."""
    parts = key.split(".")
    for place in range(len(parts) - 1):
        if type(modules.get(".".join(parts[: place + 1]))).__name__ not in _CONTAINERS:
            continue
        owner = ".".join(parts[:place])
        if any(cls.__module__.startswith("peft.") for cls in type(modules[owner]).__mro__):
            return owner, parts[place], parts[place + 1], parts[place + 2 :]
    return None


def _own_keys(adapter: str, modules: dict[str, Any], state: dict[str, Tensor]) -> Iterator[Entry]:
    # Some methods give every layer one bank of vectors, which is saved once, from the tuner.
    splits = {key: _split(key, modules) for key in state}
    banks = {id(state[key]) for key, split in splits.items() if split and split[0] == "base_model"}
    for key, split in splits.items():
        if split is None or split[2] != adapter or split[1] == "prompt_encoder":
            continue
        owner, container, _, rest = split
        if container == "modules_to_save":
            yield ".".join([owner, *rest]), key, True
            continue
        if container == "lora_magnitude_vector":
            rest = []
        # A layer's other containers hold what can be rebuilt, as does a layer tied to another.
        learnt = container in getattr(modules[owner], "adapter_layer_names", ())
        needed = learnt and not getattr(modules[owner], "tied_adapter", None)
        if id(state[key]) in banks:
            needed = (
                owner == "base_model"
                and type(modules[f"{owner}.{container}"]).__name__ != "BufferDict"
            )
        yield ".".join([owner, container, *rest]), key, needed


def _bias_keys(
    config: Any, adapter: str, modules: dict[str, Any], state: dict[str, Tensor]
) -> Iterator[Entry]:
    mode = getattr(config, "bias", "none")
    if mode == "none":
        return
    adapted = {cut[0] for key in state if (cut := _split(key, modules)) and cut[2] == adapter}
    for key in state:
        if "bias" not in key:
            continue
        if split := _split(key, modules):
            if split[2] == adapter:
                yield ".".join([*split[:2], *split[3]]), key, False
        elif mode == "all":
            yield key, key, key.endswith(".bias") and ".original_module." not in key
        elif key.removesuffix(".base_layer.bias") in adapted:
            yield key, key, True


def _embedding_keys(
    model: Any, config: Any, adapter: str, modules: dict[str, Any], state: dict[str, Tensor]
) -> Iterator[Entry]:
    """Embeddings may always be saved. They must be if resized, or if the adapter targets them."""
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layers.append(getattr(model, getter)())
        except (AttributeError, NotImplementedError):
            continue
    targets = getattr(config, "target_modules", None) or ()
    by_token = getattr(config, "trainable_token_indices", None) is not None or (
        config.peft_type == "TRAINABLE_TOKENS"
    )
    resized = _was_resized(model, config)
    seen = set()
    for name, module in modules.items():
        if not any(module is layer for layer in layers):
            continue
        # A pattern made older releases save nothing, so only a list obliges.
        targeted = not isinstance(targets, str) and any(each in targets for each in _EMBEDDINGS)
        needed = {f"{name}.base_layer.weight"} if targeted and not by_token else set()
        if resized and id(module) not in seen and name.startswith("base_model."):
            needed |= {f"{name}{inner}.weight" for inner in ("", ".base_layer")}
            needed.add(f"{name}.token_adapter.base_layer.weight")
        seen.add(id(module))
        for key in state:
            if key.startswith(f"{name}."):
                split = _split(key, modules)
                if split is None:
                    yield key, key, key in needed
                elif split[1:3] == ("modules_to_save", adapter):
                    yield ".".join([*split[:2], *split[3]]), key, False


def _was_resized(model: Any, config: Any) -> bool:
    """Whether the vocabulary differs from that of the base model on disk."""
    base = getattr(config, "base_model_name_or_path", None)
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not base or not size:
        return False
    file: object = Path(base, "config.json")
    hub = sys.modules.get("huggingface_hub")
    if hub and not Path(base).exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(base)):
        try:
            file = hub.try_to_load_from_cache(str(base), "config.json")
        except ValueError:
            return False
    if not isinstance(file, str | Path) or not Path(file).is_file():
        return False
    try:
        return bool(read_json(Path(file)).get("vocab_size", size) != size)
    except Damaged:
        return False


def _prompt(
    adapter: str, modules: dict[str, Any], state: dict[str, Tensor]
) -> tuple[dict[str, Tensor], frozenset[str]]:
    """A prompt is saved as its encoder's output. Returns the tensors, and which are computed."""
    import torch

    home = f"prompt_encoder.{adapter}"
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
    tensors["prompt_embeddings"] = prompt
    return tensors, frozenset({"prompt_embeddings"} if layers else ())
