"""Imports that a warm host does once, so that its children need not."""

from __future__ import annotations

import contextlib
import gc
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module

#: Only these libraries are imported ahead. A test's own modules stay its own.
_AHEAD = {
    "torch": ["torch", "torch.distributed"],
    "deepspeed": [
        "deepspeed",
        # The first optimizer and the first engine import these.
        "torch._dynamo",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "pytest_zero3.zero_world",
    ],
    "transformers": ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"],
    "accelerate": ["accelerate"],
    "peft": ["peft", "transformers.trainer"],
    "trl": ["trl", "transformers.trainer", "datasets"],
    "lightning": ["lightning"],
    "datasets": ["datasets"],
    "hypothesis": [],
    "pytest_zero3": [],
    "huggingface_hub": [],
    "safetensors": [],
    "numpy": [],
}
_LEARNED = {*_AHEAD, "multiprocessing", "concurrent", "encodings"}


def modules_for(libraries: Iterable[str]) -> list[str]:
    return [module for name in libraries for module in _AHEAD.get(name, [])]


def worth_learning(before: set[str]) -> list[str]:
    """The libraries' modules that this child has imported since ``before``."""
    return [n for n in list(sys.modules) if n not in before and n.partition(".")[0] in _LEARNED]


def _fill_caches() -> None:
    """Build the libraries' tables that depend on no test, so that each child need not."""
    conversions = sys.modules.get("transformers.conversion_mapping")
    if look_up := getattr(conversions, "get_checkpoint_conversion_mapping", None):
        with contextlib.suppress(Exception):
            look_up("gpt2")


def preload(modules: Iterable[str]) -> None:
    """Import what can be imported. A test that needs the rest meets the error itself."""
    # Importing makes a million objects and next to no garbage, so collecting is wasted time.
    gc.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in modules:
            if name not in sys.modules:
                with contextlib.suppress(Exception):
                    import_module(name)
        _fill_caches()
    # DeepSpeed collects garbage many times per engine. Frozen objects are not walked, which also
    # keeps their pages shared with the host.
    gc.freeze()
    gc.enable()
