"""Hypothesis strategies for world tests.

They draw plain data, which the controller can send to the ranks and print when a test fails.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hypothesis import strategies as st

from pytest_zero3.tiny.layers import Layer, Tree

if TYPE_CHECKING:
    import torch

__all__ = ["Layer", "ModuleTree", "lora_configs", "module_trees", "zero_configs"]

_WIDTHS = st.integers(1, 9)
_BUFFER_DTYPES = ("float32", "bfloat16", "float64", "int64", "uint8", "bool")


@dataclass(frozen=True)
class ModuleTree:
    """Nested layers between an embedding and a linear head, which may be tied."""

    body: Tree
    vocabulary: int = 3
    width: int = 3
    tied: bool = False

    def build(self, seed: int = 0) -> torch.nn.Module:
        """A module that takes token ids, so ``zero_world.train`` can train it."""
        from pytest_zero3.tiny.trees import build

        return build(self.body, self.vocabulary, self.width, self.tied, seed)


def module_trees(max_layers: int = 6) -> st.SearchStrategy[ModuleTree]:
    """Modules with odd sizes, scalars, frozen, shared and tied weights, and buffers."""
    flags = st.booleans()
    layers: st.SearchStrategy[Tree] = st.one_of(
        st.builds(Layer, st.just("linear"), _WIDTHS, flags, flags),
        st.builds(Layer, st.sampled_from(["norm", "scalar", "twice"]), st.just(1), flags, flags),
        st.sampled_from([Layer(dtype) for dtype in _BUFFER_DTYPES]),
    )
    body = st.recursive(
        layers,
        lambda inner: st.lists(inner, min_size=1, max_size=3).map(tuple),
        max_leaves=max_layers,
    )
    return st.builds(ModuleTree, body, st.integers(2, 11), st.integers(2, 9), flags)


@st.composite
def lora_configs(
    draw: st.DrawFn,
    targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"),
    savable: tuple[str, ...] = ("lm_head", "norm"),
) -> dict[str, Any]:
    """Arguments for ``peft.LoraConfig``. The default module names are Llama's."""
    chosen = draw(st.lists(st.sampled_from(targets), min_size=1, max_size=3, unique=True))
    config: dict[str, Any] = {"r": draw(st.integers(1, 5)), "target_modules": chosen}
    options: dict[str, st.SearchStrategy[Any]] = {
        "lora_alpha": st.integers(1, 16),
        "use_dora": st.just(True),
        "use_rslora": st.just(True),
        "init_lora_weights": st.sampled_from([False, "gaussian"]),
        "rank_pattern": st.fixed_dictionaries({chosen[0]: st.integers(1, 7)}),
    }
    if savable:
        options["modules_to_save"] = st.lists(st.sampled_from(savable), min_size=1, unique=True)
    return config | draw(st.fixed_dictionaries({}, optional=options))


def zero_configs() -> st.SearchStrategy[dict[str, Any]]:
    """Overrides for ``zero_world.config`` and ``zero_world.initialize``, at any stage.

    The persistence threshold stays below the smallest embedding that ``module_trees`` draws, so
    that something is always partitioned.
    """
    options: dict[str, st.SearchStrategy[Any]] = {
        "bf16": st.just({"enabled": True}),
        "gradient_accumulation_steps": st.integers(2, 3),
        "gradient_clipping": st.sampled_from([0.0, 0.1]),
        "contiguous_gradients": st.just(False),
        "reduce_bucket_size": st.integers(8, 200),
        "allgather_bucket_size": st.integers(4, 100).map(lambda half: 2 * half),
        "sub_group_size": st.integers(1, 100),
        "offload_optimizer": st.just({"device": "cpu"}),
        "stage3_param_persistence_threshold": st.integers(1, 3),
        "stage3_prefetch_bucket_size": st.integers(0, 100),
        "stage3_max_live_parameters": st.integers(0, 100),
        "stage3_max_reuse_distance": st.integers(0, 100),
    }
    return st.fixed_dictionaries({}, optional=options)
