"""``from_pretrained`` loads a small random twin, whose config alone comes from the real model.

The twin is written to a folder and loaded by the library's own code, so that the way weights get
into a partitioned model is still under test.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_zero3 import libraries, patching
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import HAS_TWIN, Plan
from pytest_zero3.script.rank import choices, images, loads, real_sizes, shards, stand_ins
from pytest_zero3.script.rank.journal import MODEL_NAME, mark, note, take_first
from pytest_zero3.script.safety.ledger import Ledger, is_download
from pytest_zero3.tiny.shrink import shrink
from pytest_zero3.tiny.widths import at_width
from pytest_zero3.unsharded import is_in_init, unsharded

MAX_PARAMETERS = 200_000_000

_HUB_OPTIONS = (*stand_ins.HUB_OPTIONS, "proxies")
#: These choose among the real model's files.
_FILE_OPTIONS = ("revision", "subfolder", "variant", "use_safetensors", "from_tf", "from_flax")
_DOUBLED = re.compile(r"\b([a-z]\w*)\.\1\.")


def is_tiny_output(plan: Plan, name: object, kwargs: dict[str, Any]) -> bool:
    """Whether this run or an earlier tiny one saved what a ``from_pretrained`` call names."""
    path = Path(str(name), kwargs.get("subfolder") or "")
    files = path.glob("*") if path.is_dir() else [path]
    weights = [file for file in files if file.suffix in (".safetensors", ".bin")]
    telling = map(Path.resolve, weights or [path / "config.json" if path.is_dir() else path])
    ledger = Ledger(plan.scratch)
    return all(file.exists() and ledger.owns(file) and not is_download(file) for file in telling)


def for_any_file(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of ``from_pretrained``, for a folder that holds just one twin."""
    return {key: kwargs[key] for key in kwargs.keys() - _FILE_OPTIONS}


def install(plan: Plan) -> None:
    @patching.wrap("twin-config")
    def config(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        values, rest = wrapped(name, *args, **kwargs)
        if values and str(name) not in stand_ins.folders:
            real = None if is_tiny_output(plan, name, kwargs) else values
            values = at_width(shrink(real), plan.width) if real else values
            real_sizes.remember(str(name), real, values)
        values = choices.in_model(plan, values)
        if values and (values.get("thinker_config") or values).get("vision_config"):
            images.seeing.add(str(values.get("model_type")))
        if values and is_in_init():
            _import_model(values.get("model_type"))
        return values, rest

    @patching.wrap("twin-model")
    def model(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if name is None:
            return wrapped(name, *args, **kwargs)
        if base := _base_of_adapter(Path(name)):
            kwargs["adapter_kwargs"], name = {"_adapter_model_path": str(name)}, base
        if str(name) not in stand_ins.folders and is_tiny_output(plan, name, kwargs):
            return loads.checked(str(name), functools.partial(wrapped, name, *args), kwargs)
        kind, loader = stand_ins.type_extended_by(cls), cls.config_class
        stand_ins.folder_for(plan, name, kwargs, is_model=True, kind=kind, loader=loader)
        folder = tempfile.mkdtemp(prefix="twin-", dir=plan.scratch)
        options = {k: kwargs[k] for k in _HUB_OPTIONS if k in kwargs}
        write_twin(cls, str(name), options, folder, may_shard=True)
        kwargs = for_any_file(kwargs)
        loaded = loads.checked(
            stand_ins.posted_name(str(name)), functools.partial(wrapped, folder, *args), kwargs
        )
        twin = loaded[0] if isinstance(loaded, tuple) else loaded
        twin.name_or_path = twin.config.name_or_path = str(name)
        return loaded


def _import_model(kind: object) -> None:
    """A twin is built outside ``zero.Init``, and leaving that undoes decorators applied in it."""
    import transformers

    with unsharded(), contextlib.suppress(KeyError, ImportError):
        transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[kind]]


def _base_of_adapter(folder: Path) -> str | None:
    if (file := folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        return str(json.loads(file.read_bytes())["base_model_name_or_path"])
    return None


def _without_memory(module: Any, name: str, parameter: Any) -> Any:
    """Not the meta device for all tensors, as some models compute settings with torch."""
    if parameter is None or parameter.is_meta:
        return None
    return sys.modules["torch"].nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _count_parameters(build: Callable[[], Any], name: str) -> int:
    """Refuses a twin that cannot be had, before any memory is spent on it."""
    hooks = sys.modules["torch"].nn.modules.module
    fix = f"add --model {name}=MODEL_TYPE with its own type or a similar one"
    try:
        with hooks.register_module_parameter_registration_hook(_without_memory):
            twin = build()
    except ImportError:  # The real model would lack the same package.
        raise
    except Exception as error:  # Whatever a model's own code raises.
        said = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise Zero3Error(f"no small twin of {name} can be built ({said}); {fix}") from error
    count: int = sum(each.numel() for each in twin.parameters())
    if count > MAX_PARAMETERS:
        raise Zero3Error(
            f"a twin of {name} would still have {count:,} parameters, over the limit of "
            f"{MAX_PARAMETERS:,}; {fix}"
        )
    return count


def _published(twin: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """The tensors in the layout of published files, which is that of before transformers 5."""
    if not libraries.satisfied("transformers>=5.0.0rc0"):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    reverted = revert_weight_conversion(twin, dict(tensors))
    # Some releases add a prefix that is there already, which would cancel their loader's mistake.
    is_doubled = any(map(_DOUBLED.search, reverted)) and not any(map(_DOUBLED.search, tensors))
    return tensors if is_doubled else reverted


@contextlib.contextmanager
def _own_init(cls: Any) -> Iterator[None]:
    """A framework may wrap ``__init__`` to add a head, which the real files do not hold."""
    outer = vars(cls).get("__init__")
    is_wrapped = inspect.isfunction(outer) and outer.__module__ != cls.__module__
    held = inspect.getclosurevars(outer).nonlocals.values() if is_wrapped and outer else ()
    inner = [each for each in held if inspect.isfunction(each) and each.__name__ == "__init__"]
    with contextlib.ExitStack() as stack:
        if inner:
            stack.callback(setattr, cls, "__init__", outer)
            cls.__init__ = inner[0]
        yield


def random_twin(build: Callable[[], Any], name: str) -> tuple[Any, int]:
    """A model that is the same on every rank, and the number of its parameters."""
    import torch

    with torch.random.fork_rng([]):
        count = _count_parameters(build, name)
        torch.default_generator.manual_seed(0)
        with torch.device("cpu"):
            twin = build()
            # Norms and biases start as constants, so nothing would show if they were not loaded.
            # A tiny head may have one rotary frequency, which no training changes.
            for key, each in twin.state_dict().items():
                is_learned = each.is_floating_point() and not key.endswith("inv_freq")
                if is_learned and each.numel() and each.min() == each.max():
                    each += 0.05 + 0.05 * torch.rand_like(each)
    return twin, count


def write_twin(
    cls: Any, name: str, hub_options: dict[str, Any], folder: str, *, may_shard: bool = False
) -> None:
    """``cls`` is the class that the script loads it with, if that is known."""
    import torch
    import transformers

    values, _ = transformers.PretrainedConfig.get_config_dict(name, **hub_options)
    if not values:
        raise Zero3Error(f"{name} has no config.json; add --model {name}=MODEL_TYPE")
    cls = cls or transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[values["model_type"]]]
    # The class that saved the real model, so that the same weights are missing or left over.
    if not cls.__module__.startswith("transformers_modules"):
        cls = getattr(transformers, (values.get("architectures") or [""])[0], cls)
    with unsharded(), _own_init(cls):
        twin, count = random_twin(
            lambda: cls(cls.config_class.from_dict(copy.deepcopy(values))),
            stand_ins.posted_name(name),
        )
    dtype = getattr(torch, str(values.get("dtype") or values.get("torch_dtype")), torch.float32)
    # Of tied weights the first name, as in the real files.
    state = {
        id(t): (key, t) for key, t in reversed(twin.to(dtype).state_dict(keep_vars=True).items())
    }
    tensors = {key: tensor.detach() for key, tensor in reversed(state.values())}
    tensors = {key: each.contiguous().clone() for key, each in _published(twin, tensors).items()}
    files = shards.count_published(twin, name) if may_shard else 1
    shards.publish(tensors, Path(folder), files)
    Path(folder, "config.json").write_text(json.dumps(values))
    if values.get("model_type") == "whisper":  # Its languages and tasks are named only there.
        with contextlib.suppress(OSError):
            generation = transformers.GenerationConfig.from_pretrained(name, **hub_options)
            generation.to_json_file(Path(folder, "generation_config.json"))
    size = f"{count:,} parameters{', in shards like the real one' if files > 1 else ''}"
    mark(HAS_TWIN)
    note(f"{stand_ins.posted_name(name)} is a random {cls.__name__} of {size}")
