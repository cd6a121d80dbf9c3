"""What each adapter of a live peft model must look like on disk.

This is worked out from the model's structure, because peft's own saver is under test. Nothing
here imports peft: its classes have moved between releases, and its attribute names have not.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.base_config import config_of
from pytest_zero3.weights.derived import derive, prompt_tensors
from pytest_zero3.weights.names import without_wrappers
from pytest_zero3.weights.peft_names import DORA_VECTOR, MODULES_TO_SAVE, PROMPT_ENCODER, saved_name

_CONTAINERS = {"ModuleDict", "ParameterDict", "BufferDict"}
#: The keys of the methods that have no container for each adapter.
_UNCONTAINED = {
    "ADAPTION_PROMPT": re.compile(r"\.adaption_\w+$"),
    "XLORA": re.compile(r"\.internal_xlora_classifier\."),
}
_EMBEDDINGS = ("embed_tokens", "lm_head")


#: For each live key, something that is equal only for the keys of one tensor.
Identities = Mapping[str, object]


@dataclass(frozen=True)
class AdapterKeys:
    """The keys of one adapter's file."""

    #: Each saved key, with the live key that holds its values.
    sources: dict[str, str]
    #: The saved keys that a sound file may leave out.
    optional: list[str]
    #: The live keys that exist only because of this adapter.
    own: list[str]
    #: Whether the file also holds a prompt, which has no live key.
    has_prompt: bool = False


def _modules(model: Any) -> dict[str, Any]:
    named = model.named_modules(remove_duplicate=False)
    return {without_wrappers(name): module for name, module in named}


def adapter_keys(model: Any, identities: Identities) -> dict[str, AdapterKeys]:
    """Work out the keys of each adapter, starting with the one for the top of a folder."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        return {}
    modules = _modules(model)
    live_keys = {without_wrappers(key): key for key in identities}
    state = {bare: identities[key] for bare, key in live_keys.items()}
    # transformers' own add_adapter() has no PeftModel around it, but saves as if it had.
    prefix = "base_model.model." if vars(model).get("_hf_peft_config_loaded") else ""
    active = getattr(model, "active_adapter", None)
    # peft saves each of X-LoRA's experts with the rest of the model.
    has_experts = any(config.peft_type == "XLORA" for config in configs.values())
    adapters = {}
    for adapter in sorted(configs, key=lambda name: (name != "default", name != active)):
        config = configs[adapter]
        if pattern := _UNCONTAINED.get(config.peft_type):
            # Only the active adapter's tensors are in the model.
            own = [(key, key, True) for key in state if pattern.search(key) and adapter == active]
        else:
            own = list(_own_keys(adapter, config, modules, state))
        entries = [
            *own,
            *_bias_keys(config, adapter, modules, state),
            *_embedding_keys(model, config, adapter, modules, state),
        ]
        if has_experts and config.peft_type != "XLORA":
            entries += [(key, key, False) for key in state]
            entries += [
                (re.sub(rf"\.{re.escape(adapter)}(?=\.\w+$)", "", k), k, False) for k in state
            ]
        sources = {prefix + saved: live_keys[live] for saved, live, _ in entries}
        required = {prefix + saved for saved, _, needed in entries if needed}
        adapters[adapter] = AdapterKeys(
            sources,
            optional=[key for key in sources if key not in required],
            own=[live_keys[live] for _, live, _ in own],
            has_prompt=bool(getattr(config, "is_prompt_learning", False)),
        )
    return adapters


def adapter_weights(model: Any, adapter: str, keys: AdapterKeys, whole: Weights) -> Weights:
    """Take one adapter's weights, under their saved names, out of the whole model's."""
    tensors = {saved: whole.load(live) for saved, live in keys.sources.items()}
    computed = derive(adapter, model.peft_config[adapter], _modules(model), tensors)
    if keys.has_prompt:
        state = {without_wrappers(key): whole.load(key) for key in whole}
        prompt, computed = prompt_tensors(adapter, _modules(model), state)
        tensors.update(prompt)
    per_rank = whole.per_rank or {}
    return Weights(
        "adapter",
        {name: Spec.of(tensor) for name, tensor in tensors.items()},
        tensors.__getitem__,
        optional=frozenset(keys.optional),
        computed=computed,
        per_rank={
            saved: per_rank[live] for saved, live in keys.sources.items() if live in per_rank
        },
        world_size=whole.world_size,
    )


def adapter_by_names(whole: Weights, adapter: str) -> Weights | None:
    """One adapter out of a peft model's state dict, such as a raw checkpoint, if it is in there.

    With no model to ask, this goes by key names, and lets any other tensor be saved or not.
    """
    required = {saved: key for key in whole if (saved := saved_name(key, adapter)) != key}
    if not required:
        return None
    sources = {**{key: key for key in whole if saved_name(key, adapter) == key}, **required}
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
            # FRoD has a container for each kind of layer inside its own.
            inner = modules.get(".".join(parts[: place + 2]))
            end = place + (2 if type(inner).__name__ == "BufferDict" else 1)
            return owner, ".".join(parts[place:end]), parts[end], parts[end + 1 :]
    return None


def _own_keys(
    adapter: str, config: Any, modules: dict[str, Any], state: Identities
) -> Iterator[Entry]:
    # Some methods give every layer one bank of vectors, which is saved once, from the tuner.
    splits = {key: _split(key, modules) for key in state}
    banks = {state[key] for key, split in splits.items() if split and split[0] == "base_model"}
    for key, split in splits.items():
        if split is None or split[2] != adapter or split[1] == PROMPT_ENCODER:
            continue
        owner, container, _, rest = split
        if container == MODULES_TO_SAVE:
            yield ".".join([owner, *rest]), key, True
            continue
        if container == DORA_VECTOR:
            rest = []
        if state[key] in banks:
            is_random = type(modules[f"{owner}.{container}"]).__name__ == "BufferDict"
            needed = owner == "base_model" and (not is_random or _saves_buffers(config))
        else:
            needed = _is_needed(modules[owner], container, config)
        yield (
            key if config.peft_type == "SHADOW" else ".".join([owner, container, *rest]),
            key,
            needed,
        )


def _saves_buffers(config: Any) -> bool:
    """Whether projections and indices are saved. Otherwise they are drawn again from a seed."""
    switches = ("save_projection", "save_indices", "save_precomputed_indices")
    return all(getattr(config, name, True) for name in switches)


def _is_needed(layer: Any, container: str, config: Any) -> bool:
    if getattr(layer, "tied_adapter", None):
        return False
    learnt = getattr(layer, "adapter_layer_names", ())
    # State that is not learnt is saved if it is named after the method, as paca_indices is.
    is_own = container.partition("_")[0] in {name.partition("_")[0] for name in learnt}
    return container in learnt or (is_own and _saves_buffers(config))


def _bias_keys(
    config: Any, adapter: str, modules: dict[str, Any], state: Identities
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
    model: Any, config: Any, adapter: str, modules: dict[str, Any], state: Identities
) -> Iterator[Entry]:
    """Yield the embeddings' keys. They are optional, unless resized or targeted by the adapter."""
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
                elif split[1:3] == (MODULES_TO_SAVE, adapter):
                    yield ".".join([*split[:2], *split[3]]), key, False


def _was_resized(model: Any, config: Any) -> bool:
    """Whether the vocabulary differs from that of the base model on disk."""
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    base = config_of(getattr(config, "base_model_name_or_path", None)) if size else None
    return base is not None and bool(base.get("vocab_size", size) != size)
