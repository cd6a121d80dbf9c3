"""The ``zero_world`` fixture's value: one rank's view of its world."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pytest_zero3 import libraries, parity
from pytest_zero3.configs.deepspeed import adopt_config, build_config
from pytest_zero3.errors import Zero3Error
from pytest_zero3.frameworks import accelerate, deepspeed, lightning, transformers
from pytest_zero3.parity.loops import Loop
from pytest_zero3.parity.training import Loss, MakeOptimizer, MakeScheduler, sgd
from pytest_zero3.settings import FOLDER_VARIABLE
from pytest_zero3.tiny.data import default_loss
from pytest_zero3.weights import snapshots

Config = Mapping[str, Any]


class ZeroWorld:
    """One rank's view of its world. Every method but ``config`` must be called on all ranks.

    The framework helpers take the framework's own keyword arguments, and ``config=`` for a
    DeepSpeed config other than ``self.config()``.
    """

    def __init__(self, stage: int) -> None:
        __tracebackhide__ = True
        if FOLDER_VARIABLE not in os.environ or not dist.is_initialized():
            raise Zero3Error("zero_world exists only on ranks; name it as an argument of the test")
        self.stage = stage
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local_rank = int(os.environ["LOCAL_RANK"])
        on_gpu = dist.get_backend() == "nccl"
        self.device = torch.device("cuda", self.local_rank) if on_gpu else torch.device("cpu")
        #: One folder for all ranks. pytest's ``tmp_path`` is each rank's own.
        self.tmp_path = Path(os.environ[FOLDER_VARIABLE])

    def __repr__(self) -> str:
        return f"<ZeroWorld stage={self.stage} rank={self.rank} size={self.size}>"

    def barrier(self) -> None:
        dist.barrier(device_ids=[self.local_rank] if self.device.type == "cuda" else None)

    def config(self, **overrides: Any) -> dict[str, Any]:
        """A DeepSpeed config for this stage under which even tiny tensors are partitioned.

        Dictionaries are merged, None removes a key, and ``stage3_*`` and ``offload_*`` keys go
        under ``zero_optimization``.
        """
        return build_config(self.stage, overrides)

    def initialize(self, model: torch.nn.Module, optimizer: Any = None, **overrides: Any) -> Any:
        """The DeepSpeed engine for ``model``. The default optimizer is ``torch.optim.AdamW``."""
        __tracebackhide__ = True
        return deepspeed.initialize(model, optimizer, self.config(**overrides))

    def train(
        self, engine: Any, steps: int = 2, loss: Callable[[Any], torch.Tensor] = default_loss
    ) -> list[float]:
        """Take optimizer steps and return this rank's losses. Fails unless the weights moved.

        ``loss(engine)`` makes a batch and runs the forward pass. It is seeded by rank and step,
        so a resumed engine sees the batches that it would have seen without stopping.
        """
        __tracebackhide__ = True
        return deepspeed.train(engine, steps, loss)

    def loss(self, model_or_engine: Any) -> torch.Tensor:
        """The loss that `train` uses by default, on a batch drawn from torch's generator."""
        __tracebackhide__ = True
        return default_loss(model_or_engine)

    def assert_parity(
        self,
        model: torch.nn.Module,
        loss: Loss | None = None,
        *,
        through: str | Loop = "engine",
        steps: int = 3,
        optimizer: MakeOptimizer | None = None,
        scheduler: MakeScheduler | None = None,
        **overrides: Any,
    ) -> parity.Parity:
        """Fail unless ZeRO trains a copy of ``model`` to the weights that plain torch does.

        ``loss(model, batch)`` makes the micro-batch that ``batch`` names and runs the forward
        pass; the default feeds random data. ``through`` is ``engine``, ``accelerate``,
        ``trainer``, ``fabric`` or a loop of your own. ``optimizer(model)`` and
        ``scheduler(optimizer)`` build those; the default is SGD. The rest goes to ``config``.
        """
        __tracebackhide__ = True
        return parity.assert_parity(
            model,
            self.config(**overrides),
            self.device,
            through=through,
            steps=steps,
            loss=loss,
            optimizer=sgd if optimizer is None else optimizer,
            scheduler=scheduler,
        )

    def full_state_dict(self, model_or_engine: Any) -> Mapping[str, torch.Tensor]:
        """Whole copies of all weights, on every rank, gathered without any saver's code."""
        return snapshots.take(model_or_engine, on_all_ranks=True)

    def accelerator(self, config: Config | None = None, **kwargs: Any) -> Any:
        """An ``accelerate.Accelerator``. It also takes ``DeepSpeedPlugin``'s arguments."""
        __tracebackhide__ = True
        libraries.require("zero_world.accelerator", "accelerate>=1.0.1")
        return accelerate.accelerator(adopt_config(self.stage, config), kwargs)

    def training_args(self, cls: Any = None, config: Config | None = None, **kwargs: Any) -> Any:
        """``TrainingArguments``, or a subclass such as ``trl.SFTConfig``, for two quick steps."""
        __tracebackhide__ = True
        libraries.require("zero_world.training_args", "transformers", "accelerate")
        chosen = adopt_config(self.stage, kwargs.pop("deepspeed", config))
        return transformers.training_args(cls, chosen, self.tmp_path / "output", kwargs)

    def fabric(self, config: Config | None = None, **kwargs: Any) -> Any:
        """A launched ``lightning.Fabric``."""
        __tracebackhide__ = True
        libraries.require("zero_world.fabric", "lightning")
        return lightning.fabric(adopt_config(self.stage, config), self.device.type, kwargs)

    def lightning_trainer(self, config: Config | None = None, **kwargs: Any) -> Any:
        """A quiet ``lightning.Trainer`` for two steps."""
        __tracebackhide__ = True
        libraries.require("zero_world.lightning_trainer", "lightning")
        kwargs.setdefault("default_root_dir", self.tmp_path)
        return lightning.trainer(adopt_config(self.stage, config), self.device.type, kwargs)
