"""``from_pretrained`` loads a small random twin, whose config alone comes from the real model.

The twin is written to a folder and loaded by the library's own code, so that the way weights get
into a partitioned model is still under test.
"""

from __future__ import annotations

import contextlib
import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import MODEL_NAME, note, take_first
from pytest_zero3.script.safety.ledger import Ledger, is_download
from pytest_zero3.tiny.shrink import shrink

MAX_PARAMETERS = 200_000_000

_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only", "proxies")
#: These choose among the real model's files.
_FILE_OPTIONS = ("revision", "subfolder", "variant", "use_safetensors", "from_tf", "from_flax")


def is_tiny_output(plan: Plan, name: object, kwargs: dict[str, Any]) -> bool:
    """Whether this run or an earlier tiny one saved what a ``from_pretrained`` call names."""
    path = Path(str(name), kwargs.get("subfolder") or "")
    files = path.glob("*") if path.is_dir() else [path]
    weights = [file for file in files if file.suffix in (".safetensors", ".bin")]
    telling = map(Path.resolve, weights or [path / "config.json" if path.is_dir() else path])
    ledger = Ledger(plan.scratch)
    return all(file.exists() and ledger.owns(file) and not is_download(file) for file in telling)


def install(plan: Plan) -> None:
    @patching.wrap("twin-config")
    def config(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        values, rest = wrapped(name, *args, **kwargs)
        real = values and str(name) not in plan.models and not is_tiny_output(plan, name, kwargs)
        return shrink(values) if real else values, rest

    @patching.wrap("twin-model")
    def model(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if name is None:
            return wrapped(name, *args, **kwargs)
        if base := _base_of_adapter(Path(name)):
            kwargs["adapter_kwargs"], name = {"_adapter_model_path": str(name)}, base
        if is_tiny_output(plan, name, kwargs):
            return wrapped(name, *args, **kwargs)
        folder = tempfile.mkdtemp(prefix="twin-", dir=plan.scratch)
        _write_twin(cls, str(name), {k: kwargs[k] for k in _HUB_OPTIONS if k in kwargs}, folder)
        loaded = wrapped(folder, *args, **{k: kwargs[k] for k in kwargs.keys() - _FILE_OPTIONS})
        twin = loaded[0] if isinstance(loaded, tuple) else loaded
        twin.name_or_path = twin.config.name_or_path = str(name)
        return loaded


def _base_of_adapter(folder: Path) -> str | None:
    if (file := folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        return str(json.loads(file.read_bytes())["base_model_name_or_path"])
    return None


@contextlib.contextmanager
def _outside_zero() -> Iterator[None]:
    """Have models built whole, even inside ``zero.Init`` or after TrainingArguments."""
    from transformers.integrations import deepspeed as integration

    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    kept, integration._hf_deepspeed_config_weak_ref = (
        integration._hf_deepspeed_config_weak_ref,
        None,
    )
    if zero:
        zero.shutdown_init_context()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = kept
        if zero:
            zero.restore_init_context()


def _write_twin(cls: Any, name: str, hub_options: dict[str, Any], folder: str) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    values, _ = transformers.PretrainedConfig.get_config_dict(name, **hub_options)
    if not values:
        raise Zero3Error(f"{name} has no config.json; add --model {name}=MODEL_TYPE")
    # The class that saved the real model, so that the same weights are missing or left over.
    if not cls.__module__.startswith("transformers_modules"):
        cls = getattr(transformers, (values.get("architectures") or [""])[0], cls)
    config = cls.config_class.from_dict(copy.deepcopy(values))
    with _outside_zero(), torch.random.fork_rng([]):
        with torch.device("meta"):
            count = sum(each.numel() for each in cls(copy.deepcopy(config)).parameters())
        if count > MAX_PARAMETERS:
            raise Zero3Error(
                f"a twin of {name} would still have {count:,} parameters, over the limit of "
                f"{MAX_PARAMETERS:,}; add --model {name}=MODEL_TYPE with a similar type"
            )
        torch.default_generator.manual_seed(0)
        with torch.device("cpu"):
            twin = cls(config)
    dtype = getattr(torch, str(values.get("dtype") or values.get("torch_dtype")), torch.float32)
    # Of tied weights the first name, as in the real files.
    state = {
        id(t): (key, t) for key, t in reversed(twin.to(dtype).state_dict(keep_vars=True).items())
    }
    tensors = {key: tensor.detach().contiguous() for key, tensor in state.values()}
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(values))
    note(f"{name} is a random {cls.__name__} of {count:,} parameters")
