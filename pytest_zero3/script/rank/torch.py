"""Has this torch on a CPU answer as the reporter's did on a GPU, and ends data loaders early.

Libraries are told the truth, that there is no GPU. Only the script is told otherwise, so that it
takes the same branches as it did for the reporter. A framework's ``set_device`` is answered too.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import sys
import time
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from pytest_zero3 import libraries, patching
from pytest_zero3.frameworks import engines
from pytest_zero3.script.plan import LOADER_CUT, Plan
from pytest_zero3.script.rank.journal import called_by_script, callers, mark, note

#: DeepSpeed's CPU accelerator gives its current device as a text of digits.
_CUDA = re.compile(r"cuda(:\d+)?|\d+")
_MEMORY = 80 << 30
_COMPILE_HELPERS = ("deepspeed", "liger_kernel")
NO_CPU_QUANTIZING = "transformers<4.45"
_QUANTIZING = (
    *("is_bitsandbytes_available", "from_pretrained", "validate_environment", "update_device_map"),
)
#: The packages that call these without asking whether there is a GPU.
_UNGUARDED = {
    "set_device": ("swift", "llamafactory", "llmtuner", "transformers"),
    "current_device": ("peft",),
    "is_bf16_supported": ("llmtuner",),
}


class _Event:
    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """A CPU has finished by the time that it returns."""

    def elapsed_time(self, end: _Event) -> float:
        return (end._time - self._time) * 1000


def _answers() -> dict[str, object]:
    properties = SimpleNamespace(name="CPU", total_memory=_MEMORY, major=8, minor=0)
    constants: dict[str, object] = {
        "is_available is_bf16_supported": True,
        "set_device synchronize init ipc_collect set_per_process_memory_fraction": None,
        "reset_peak_memory_stats reset_max_memory_allocated": None,
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
        "current_device": int(os.environ["LOCAL_RANK"]),
        "device_count": int(os.environ["LOCAL_WORLD_SIZE"]),
        "get_device_name memory_summary": "CPU",
        "get_device_capability": (8, 0),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "device": contextlib.nullcontext(),
    }
    return {name: value for names, value in constants.items() for name in names.split()}


def _is_unguarded(name: str) -> bool:
    return name in _UNGUARDED and next(callers())[0] in _UNGUARDED[name]


def _chooses_dtype() -> bool:
    """Without a GPU, ms-swift before 3 trains in fp32 by default, and refuses fp16."""
    return any(p == "swift" and frame.f_code.co_name == "select_dtype" for p, frame in callers())


def _guards_bitsandbytes() -> bool:
    """These releases of transformers insist on a GPU for it, which it no longer needs."""
    package, frame = next(callers())
    is_guard = package == "transformers" and frame.f_code.co_name in _QUANTIZING
    return is_guard and libraries.satisfied(NO_CPU_QUANTIZING)


def _answer_script(torch: Any, _: list[str]) -> None:
    """Answer in the module's attribute look-up, so that libraries still get the real objects."""
    answers = _answers()
    for_quantizing = {"is_available": True, "current_device": torch.device("cpu")}

    class Answering(type(torch.cuda)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            is_known = name in answers or name == "Event"
            if is_known and (called_by_script() or _is_unguarded(name) or _chooses_dtype()):
                note(f"torch.cuda.{name} is answered without a GPU")
                return lambda *args, **kwargs: _Event() if name == "Event" else answers[name]
            if name in for_quantizing and _guards_bitsandbytes():
                note("transformers is told of a GPU, so that it lets bitsandbytes quantize")
                return lambda: for_quantizing[name]
            return super().__getattribute__(name)

    torch.cuda.__class__ = Answering
    # ms-swift 3.11 logs this figure of whichever device it is on.
    vars(torch.cpu).setdefault("max_memory_reserved", lambda device=None: 0)


def _redirect_devices(torch: Any, _: list[str]) -> None:
    def on_cpu(value: Any) -> Any:
        named = isinstance(value, str | torch.device) and _CUDA.fullmatch(str(value))
        if named or type(value) is int:
            note("CUDA devices are the CPU")
            return torch.device("cpu")
        return value

    moves = (torch.Tensor.to, torch._C._nn._parse_to)

    class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func is torch.device:
                is_index = len(args) == 1 and str(args[0]).isdigit()
                args = ("cuda", int(args[0])) if is_index else args
                # Before 4.29, Trainer takes a GPU for granted wherever there are ranks.
                if sys._getframe(1).f_code.co_name == "_setup_devices":
                    args = ("cpu", 0) if "cuda" in str(args[0]) else args
            elif "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
            elif func in moves:
                args = tuple(map(on_cpu, args))
            elif getattr(func, "__name__", "").startswith("all_gather_") and args[1:]:
                is_scalar = getattr(args[1], "ndim", 1) == 0  # NCCL takes one, and gloo does not.
                args = (args[0], args[1].reshape(1), *args[2:]) if is_scalar else args
                with torch.no_grad():  # gloo's own copies would be recorded, and then refused.
                    return func(*args, **kwargs)
            return func(*args, **kwargs)

    def stay(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        note(".cuda() and .pin_memory() leave tensors where they are")
        return tensor

    torch.Tensor.cuda = torch.Tensor.pin_memory = stay
    torch.Tensor.record_stream = lambda tensor, stream: None
    OnCpu().__enter__()

    @patching.wrap("load-on-cpu")
    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if "map_location" in kwargs:
            kwargs["map_location"] = on_cpu(kwargs["map_location"])
        return wrapped(*args[:1], *map(on_cpu, args[1:2]), *args[2:], **kwargs)


def _swap(args: Any, kwargs: Any, old: str, new: str, text: str) -> tuple[Any, Any]:
    def swapped(value: Any) -> Any:
        if isinstance(value, str) and old in value.lower():
            note(text)
            return new
        return value

    return [*map(swapped, args[:1]), *args[1:]], {
        key: swapped(value) if key.endswith(("backend", "device_type")) else value
        for key, value in kwargs.items()
    }


def install(plan: Plan, device: str) -> None:
    if device == "cpu":
        _do_without_cuda()
    if plan.steps:
        _limit_loaders(plan.steps)
    if plan.loads_any_class:
        patching.wrap("load-any-class")(_load_any_class)
    if plan.has_lenient_scheduler:
        patching.edit("lenient-scheduler")(lambda module, _: setattr(module, "zip", _zip))
    if plan.imports_dynamo_anywhere:
        patching.wrap("dynamo-before-init")(_import_dynamo_first)


def _import_dynamo_first(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if "torch._dynamo" not in sys.modules:
        note("torch._dynamo is imported before zero.Init, as from torch 2.13 on it fails inside")
        import_module("torch._dynamo")
    return wrapped(*args, **kwargs)


def _zip(*lists: Any, strict: bool = False) -> Any:
    if strict and len({len(each) for each in lists if isinstance(each, list)}) > 1:
        note("the scheduler may count more groups than the optimizer has, as before torch 2.10")
    return zip(*lists, strict=False)


def _load_any_class(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("weights_only") is None:
        kwargs["weights_only"] = False
        note("torch.load defaults to weights_only=False, as it did before torch 2.6")
    return wrapped(*args, **kwargs)


def _do_without_cuda() -> None:
    patching.edit("answer-for-cuda")(_answer_script)
    patching.edit("cuda-is-cpu")(_redirect_devices)

    @patching.wrap("gloo-for-nccl")
    def with_gloo(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _swap(args, kwargs, "nccl", "gloo", "gloo in place of NCCL")
        kwargs.pop("device_id", None)
        kwargs.pop("device_ids", None)
        return wrapped(*args, **kwargs)

    @patching.wrap("eager-helpers")
    def compile_(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if args and inspect.isfunction(args[0]) and next(callers())[0] in _COMPILE_HELPERS:
            return args[0]
        return wrapped(*args, **kwargs)

    @patching.wrap("cpu-mesh")
    def mesh(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        args, kwargs = _swap(args, kwargs, "cuda", "cpu", "CUDA devices are the CPU")
        wrapped(*args, **kwargs)

    @patching.wrap("ddp-on-cpu")
    def ddp(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        if args[1:] or kwargs.get("device_ids"):
            note("CUDA devices are the CPU")
        nowhere = [None] * len(args[1:3])
        kwargs |= dict.fromkeys(kwargs.keys() & {"device_ids", "output_device"})
        wrapped(*args[:1], *nowhere, *args[3:], **kwargs)

    @patching.wrap("cpu-autocast")
    def autocast(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        if called_by_script("torch", "typing_extensions"):
            args, kwargs = _swap(args, kwargs, "cuda", "cpu", "autocast is the CPU's")
        wrapped(*args, **kwargs)


def _limit_loaders(steps: int) -> None:
    batches = steps

    def allow_for_accumulation(engine: Any) -> None:
        nonlocal batches
        batches = max(batches, steps * engine.gradient_accumulation_steps())

    engines.on_built(allow_for_accumulation)

    @patching.wrap("short-loaders")
    def limit(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        batch = wrapped()
        if self._num_yielded > batches:
            note(f"a DataLoader ends after {batches} batches")
            mark(LOADER_CUT)
            raise StopIteration
        return batch
