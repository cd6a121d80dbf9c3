"""Arguments that tell a script, transformers and Lightning which hardware to use."""

from __future__ import annotations

import os
from typing import Any

from pytest_zero3.adapt.journal import TRAINING_ARGUMENTS, called_by_script, note, patch

LIGHTNING_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")
#: TrainingArguments that only a GPU can honour.
_GPU_ONLY = ("tf32", "use_liger_kernel", "torch_compile", "ddp_backend")


def install(device: str) -> None:
    def lightning(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        world = {"devices": here, "num_nodes": int(os.environ["WORLD_SIZE"]) // here}
        for name, value in (world | {"accelerator": device}).items():
            if kwargs.get(name, "auto") not in ("auto", value):
                note(f"Lightning gets {name}={value!r} in place of {kwargs[name]!r}")
            kwargs[name] = value
        wrapped(*args, **kwargs)

    patch("argparse", "ArgumentParser.parse_known_args")(_local_rank)
    for module in _FABRICS:
        patch(module, "Fabric.__init__")(lightning)
    for module in LIGHTNING_TRAINERS:
        patch(module, "Trainer.__init__")(lightning)
    if device == "cpu":
        patch(*TRAINING_ARGUMENTS)(_training_arguments)
        for name in ("from_pretrained", "_from_config"):
            patch("transformers.modeling_utils", f"PreTrainedModel.{name}")(_model_arguments)


def _local_rank(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    namespace, rest = wrapped(*args, **kwargs)
    if hasattr(namespace, "local_rank") and called_by_script("argparse"):
        namespace.local_rank = int(os.environ["LOCAL_RANK"])
        note("--local_rank is set, as the deepspeed launcher sets it")
    return namespace, rest


def _training_arguments(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
    for name in _GPU_ONLY:
        if value := getattr(self, name, None):
            setattr(self, name, False if value is True else None)
            note(f"{name}={value!r} is dropped")
    wrapped(*args, **kwargs)


def _model_arguments(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    text = "the model's default attention in place of flash attention"
    if "flash" in str(kwargs.get("attn_implementation")):
        del kwargs["attn_implementation"]
        note(text)
    if kwargs.pop("use_flash_attention_2", False):
        note(text)
    for config in (*args[:1], kwargs.get("config")):
        if "flash" in str(getattr(config, "_attn_implementation", None)):
            config._attn_implementation = None
            note(text)
    # Not dropped: transformers refuses any device_map under ZeRO-3, as it did for the reporter.
    if kwargs.get("device_map") not in (None, "cpu"):
        note(f"device_map='cpu' in place of {kwargs['device_map']!r}")
        kwargs["device_map"] = "cpu"
    return wrapped(*args, **kwargs)
