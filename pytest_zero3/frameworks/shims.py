"""Every patch that makes a library run on a CPU, or on a newer torch. None changes the weights."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NamedTuple

from wrapt import register_post_import_hook, wrap_function_wrapper

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error

LIGHTNING_STRATEGIES = tuple(
    f"{package}.strategies.deepspeed"
    for package in (
        "lightning.fabric",
        "lightning.pytorch",
        "lightning_fabric",
        "pytorch_lightning",
    )
)

Patch = Callable[[Any], None]


class Shim(NamedTuple):
    name: str
    #: The versions that need it, as a requirement; None for all.
    versions: str | None
    reason: str
    #: It is applied to each of these as soon as it has been imported.
    modules: tuple[str, ...]
    patch: Patch


SHIMS: dict[str, Shim] = {}
#: These let an old library run on a new torch, so a GPU needs them too.
ANY_DEVICE = {"no-empty-parameter-group"}
_applied: dict[str, str] = {}
_switched_off: set[str] = set()


def _shim(name: str, versions: str | None, *modules: str) -> Callable[[Patch], Patch]:
    def register(patch: Patch) -> Patch:
        reason = " ".join((patch.__doc__ or "").split())
        SHIMS[name] = Shim(name, versions, reason, modules, patch)
        return patch

    return register


@_shim("no-shared-memory-op", None, "deepspeed.comm.torch")
def _no_shared_memory_op(module: Any) -> None:
    """DeepSpeed would compile a shared-memory all-reduce on first use. gloo does the same job."""
    module.build_shm_op = lambda: None


@_shim("wait-for-gathers", "deepspeed<0.19.8", "deepspeed.runtime.zero.partition_parameters")
def _wait_for_gathers(module: Any) -> None:
    """A gather of several parameters waits only for the last, which is enough on NCCL alone."""

    def waiting(collective: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if handle := collective(*args, **kwargs):
                handle.wait()
            return handle

        return call

    def gather(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        names = (
            () if "wait-for-gathers" in _switched_off else ("all_gather", "all_gather_into_tensor")
        )
        originals = {name: getattr(module.dist, name) for name in names}
        vars(module.dist).update({name: waiting(each) for name, each in originals.items()})
        try:
            return wrapped(*args, **kwargs)
        finally:
            vars(module.dist).update(originals)

    wrap_function_wrapper(module, "Init._allgather_params_coalesced", gather)


def _tell_deepspeed_of_ranks() -> None:
    """As accelerate does on a GPU. Otherwise zero.Init works out batch sizes for a world of one."""
    if import_module("torch.distributed").is_initialized():
        import_module("deepspeed.comm").init_distributed("gloo", auto_mpi_discovery=False)


@_shim("accelerate-ranks", None, "accelerate.state")
def _accelerate_ranks(state: Any) -> None:
    """Unless told that it is on a CPU, accelerate takes every rank for process 0 of 1."""
    original = state.PartialState.__init__

    @functools.wraps(original)
    def on_cpu(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        original(self, True, **kwargs)
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            _tell_deepspeed_of_ranks()

    state.PartialState.__init__ = on_cpu


@_shim("trainer-use-cpu", None, "transformers.training_args")
def _trainer_use_cpu(module: Any) -> None:
    """Without a GPU, TrainingArguments accepts bf16 only together with use_cpu."""

    def on_cpu(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        self.use_cpu = True
        wrapped(*args, **kwargs)
        if self.deepspeed:
            _tell_deepspeed_of_ranks()

    wrap_function_wrapper(module, "TrainingArguments.__post_init__", on_cpu)


@_shim("no-empty-parameter-group", "transformers<5.3", "transformers.trainer")
def _no_empty_parameter_group(module: Any) -> None:
    """DeepSpeed drops an empty group that the scheduler has counted, which new torch rejects."""

    def without(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        made = wrapped(*args, **kwargs)
        self.optimizer.param_groups[:] = [g for g in self.optimizer.param_groups if g["params"]]
        return made

    wrap_function_wrapper(module, "Trainer.create_optimizer", without)


@_shim("lightning-strategy", None, *LIGHTNING_STRATEGIES)
def _lightning_strategy(module: Any) -> None:
    """Lightning's DeepSpeed strategy refuses a CPU, and needs a device with an index."""
    import torch

    strategy = module.DeepSpeedStrategy
    strategy.setup_environment = module.DDPStrategy.setup_environment
    module._validate_device_index_selection = lambda devices: None
    # DeepSpeed takes the index for the local rank.
    strategy.root_device = property(lambda _: torch.device("cpu", int(os.environ["LOCAL_RANK"])))


def _apply(shim: Shim, announce: Callable[[Shim], None], module: Any) -> None:
    shim.patch(module)
    announce(shim)
    _applied[shim.name] = shim.reason


def install(device: str, announce: Callable[[Shim], None] = lambda shim: None) -> None:
    """Have each shim applied when its library is imported."""
    for shim in SHIMS.values():
        wanted = device == "cpu" or shim.name in ANY_DEVICE
        if wanted and (shim.versions is None or libraries.satisfied(shim.versions)):
            for name in shim.modules:
                register_post_import_hook(functools.partial(_apply, shim, announce), name)


def switch_off(names: Iterable[str]) -> None:
    """For the test of the very bug that a shim avoids. The others only let a library start."""
    for name in names:
        if name != "wait-for-gathers":
            raise Zero3Error(f"zero_without_shim: {name!r} cannot be; 'wait-for-gathers' can")
        _switched_off.add(name)


def in_force() -> dict[str, str]:
    return {name: reason for name, reason in _applied.items() if name not in _switched_off}
