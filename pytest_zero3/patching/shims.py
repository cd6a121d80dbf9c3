"""The code of the shims, which make a library run on a CPU or on a newer torch.

`registry` has the reason for each.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.patching import nvme, old_deepspeed
from pytest_zero3.patching.apply import edit, is_switched_off, wrap

#: The one shim that hides a bug which users have too, if their torch is this new.
EMPTY_GROUP, STRICT_TORCH = "no-empty-parameter-group", ">=2.10"
#: Each is called when that shim has removed a group.
on_empty_group: list[Callable[[], None]] = []
#: These start DeepSpeed's own communication on a GPU. Earlier ones start only torch's.
_TELLS = "accelerate>=0.19"


def install(device: str) -> None:
    """Have each shim that this device needs applied when its library is imported."""
    wrap("no-empty-parameter-group")(_no_empty_parameter_group)
    old_deepspeed.install(device)
    if device == "cpu":
        wrap("no-shared-memory-op")(lambda *_: None)
        wrap("plain-swapping")(nvme.start_swapper)
        wrap("wait-for-gathers")(_wait_for_gathers)
        wrap("accelerate-ranks")(_accelerate_ranks)
        wrap("old-accelerate-type")(_old_accelerate_type)
        wrap("trainer-use-cpu")(_trainer_use_cpu)
        edit("lightning-strategy")(_lightning_strategy)
    else:
        edit("probe-without-nvcc")(_probe_without_nvcc)


def allow_torchvision() -> None:
    @edit("torchvision-without-ops")
    def skip_registrations(extension: Any, _: list[str]) -> None:
        if not extension._has_ops():
            name = "torchvision._meta_registrations"
            sys.modules[name] = ModuleType(name)

    @edit("torchvision-video-reader")
    def add_reader(module: Any, _: list[str]) -> None:
        vars(module).setdefault("VideoReader", type("VideoReader", (), {}))


def _probe_without_nvcc(module: Any, _: list[str]) -> None:
    """These builders serve only that probe. Building an op still asks for nvcc."""

    def lenient(probe: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return probe(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ not in ("MissingCUDAException", "FileNotFoundError"):
                raise
            return False

    for builder in module.ALL_OPS.values():
        builder.is_compatible = partial(lenient, builder.is_compatible)


def _wait_for_gathers(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def waiting(collective: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if handle := collective(*args, **kwargs):
                handle.wait()
            return handle

        return call

    comm = import_module("deepspeed.comm")
    names = () if is_switched_off("wait-for-gathers") else ("all_gather", "all_gather_into_tensor")
    originals = {name: getattr(comm, name) for name in names}
    vars(comm).update({name: waiting(each) for name, each in originals.items()})
    try:
        return wrapped(*args, **kwargs)
    finally:
        vars(comm).update(originals)


def _tell_deepspeed_of_ranks() -> None:
    """Do as accelerate does on a GPU. Otherwise zero.Init works out batch sizes for one rank."""
    if import_module("torch.distributed").is_initialized():
        import_module("deepspeed.comm").init_distributed("gloo", auto_mpi_discovery=False)


def _accelerate_ranks(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    wrapped(**kwargs | {"cpu": True})  # Its only positional argument is `cpu`.
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and libraries.satisfied(_TELLS):
        _tell_deepspeed_of_ranks()


def _old_accelerate_type(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
    """As on a GPU, the first state of a process decides."""
    is_first = not self._shared_state
    wrapped(*args, **kwargs)
    self.device = import_module("torch").device("cpu", 0)  # Trainer refuses fp16 on a plain "cpu".
    if is_first and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        if libraries.satisfied(_TELLS):
            import_module("deepspeed.comm").init_distributed("gloo", auto_mpi_discovery=False)
        elif not (dist := import_module("torch.distributed")).is_initialized():
            dist.init_process_group("gloo")
        self.distributed_type = import_module("accelerate").DistributedType.DEEPSPEED


def _trainer_use_cpu(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
    self.use_cpu = True
    wrapped(*args, **kwargs)
    if self.deepspeed:
        _tell_deepspeed_of_ranks()
    state = getattr(self, "distributed_state", None)
    if state and (self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"):
        # As on a GPU. trl loads models by this, and an old accelerate builds its engine by it.
        state.distributed_type = import_module("accelerate").DistributedType.DEEPSPEED


def _no_empty_parameter_group(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
    made = wrapped(*args, **kwargs)
    # Where the config names the optimizer, Trainer holds accelerate's DummyOptim, which has none.
    groups = getattr(self.optimizer, "param_groups", [])
    kept = [group for group in groups if group["params"]]
    if len(kept) < len(groups) and not is_switched_off(EMPTY_GROUP):
        groups[:] = kept
        for listener in on_empty_group:
            listener()
    return made


def _lightning_strategy(module: Any, _: list[str]) -> None:
    import torch

    strategy = module.DeepSpeedStrategy
    module.CUDAAccelerator = object  # It only asks whether its accelerator is one.
    module._validate_device_index_selection = lambda devices: None
    # DeepSpeed takes the index for the local rank.
    strategy.root_device = property(lambda _: torch.device("cpu", int(os.environ["LOCAL_RANK"])))
