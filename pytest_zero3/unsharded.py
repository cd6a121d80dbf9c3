"""Building whole models in a process where ZeRO-3 would partition each new one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

_PARTITIONING = "deepspeed.runtime.zero.partition_parameters"
#: Begins the name under which that module keeps each of torch's functions that it replaces.
_ORIGINAL = "_orig_torch_"
_IS_ENABLED = "is_deepspeed_zero3_enabled"


@contextmanager
def switched(module: str, name: str, value: object) -> Iterator[None]:
    """Set a module's switch for a while, if it is imported and this release has that switch."""
    with ExitStack() as stack:
        if hasattr(found := sys.modules.get(module), name):
            stack.callback(setattr, found, name, getattr(found, name))
            setattr(found, name, value)
        yield


@contextmanager
def unsharded() -> Iterator[None]:
    """Inside, new modules are whole and need no collective, even within ``zero.Init``."""
    zero = sys.modules.get(_PARTITIONING)
    with ExitStack() as stack:
        for module in ("transformers.integrations.deepspeed", "transformers.deepspeed"):
            stack.enter_context(switched(module, "_hf_deepspeed_config_weak_ref", None))
        # axolotl and some scripts replace this with a function that always says yes. The library's
        # own stays, as a module that is first imported in here would keep ours.
        for module in ("transformers.integrations.deepspeed", "transformers.modeling_utils"):
            if getattr(sys.modules.get(module), _IS_ENABLED, bool)():
                stack.enter_context(switched(module, _IS_ENABLED, lambda: False))
        if zero and is_in_init():
            stack.enter_context(_paused(zero))
        yield


def is_in_init() -> bool:
    """Whether ``zero.Init`` is in force. It is not within `unsharded`."""
    hook = _PARTITIONING in sys.modules and sys.modules["torch"].nn.Module.__init_subclass__
    return getattr(hook, "__module__", None) == _PARTITIONING


@contextmanager
def _paused(zero: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if hasattr(zero, "restore_init_context"):
            zero.shutdown_init_context()
            stack.callback(zero.restore_init_context)
        else:  # Before deepspeed 0.10, it cannot be entered again halfway.
            torch = sys.modules["torch"]
            stack.enter_context(patch.object(zero.Init, "_post_init_method", lambda *_: None))
            stack.enter_context(patch.object(torch.nn.Module, "apply", torch.nn.Module._old_apply))
            stack.enter_context(patch.object(torch.Tensor, "__new__", torch.Tensor.__old_new__))
            for name in (each for each in vars(zero) if each.startswith(_ORIGINAL)):
                stack.enter_context(patch.object(torch, name[len(_ORIGINAL) :], vars(zero)[name]))
        yield
