"""The usual config for a file that a report names and does not show, such as ``ds_z3.json``."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

_STAGE = re.compile(r"(?<![a-z])(?:z|zero|s|stage|ds)[-_]?([0-3])(?!\d)")
#: Such a config has settings that its name does not spell out.
_SPECIAL = re.compile(r"nvme|\dpp|\+\+|hpz|mics|tp|fp8|zenflow|infinity")
_FILLED_IN = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
_OF_WIDTH = (
    "reduce_bucket_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
)


class Usual(NamedTuple):
    stage: int
    #: Of ``offload_optimizer`` and ``offload_param``, those that go to the CPU.
    offloaded: tuple[str, ...]

    @classmethod
    def named(cls, path: str) -> Usual | None:
        """None unless the file's name tells one stage."""
        name = os.path.basename(path).lower()
        stages = set(_STAGE.findall(name))
        if len(stages) != 1 or _SPECIAL.search(name):
            return None
        stage = int(stages.pop())
        parts = ("offload_optimizer", "offload_param")[: (0, 1, 1, 2)[stage]]
        return cls(stage, parts if re.search(r"(?<!no_)(?<!no-)(?<!no)offload", name) else ())

    def sentence(self, path: str) -> str:
        return (
            f"{path} does not exist, so the usual config for stage {self.stage}"
            f"{' with offload' if self.offloaded else ''} stands in; --config gives the real one"
        )

    def for_deepspeed(self) -> dict[str, Any]:
        """It leaves to Trainer all that Trainer can fill in."""
        zero: dict[str, Any] = {"stage": self.stage}
        zero |= {part: {"device": "cpu"} for part in self.offloaded}
        if self.stage == 3:
            zero |= dict.fromkeys(_OF_WIDTH, "auto")
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        return {
            **dict.fromkeys(_FILLED_IN, "auto"),
            **{name: {"enabled": "auto"} for name in ("bf16", "fp16")},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero,
        }

    def for_accelerate(self) -> dict[str, Any]:
        section: dict[str, Any] = {"zero_stage": self.stage}
        section |= {f"{part}_device": "cpu" for part in self.offloaded}
        section |= dict.fromkeys(("zero3_init_flag", "zero3_save_16bit_model"), self.stage == 3)
        return {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "DEEPSPEED",
            "num_processes": 2,
            "deepspeed_config": section,
        }
