"""Which of a report's versions can be used here, and which it is about."""

from __future__ import annotations

import datetime
from typing import NamedTuple

from packaging.version import Version

from pytest_zero3 import libraries
from pytest_zero3.script.needs import FRAMEWORKS
from pytest_zero3.stacks.spec import Stack

#: A package that requires one of these is installed without it.
FOR_A_GPU = frozenset({"flash-attn", "xformers", "apex", "vllm", "unsloth"})
#: The torch installed here is shared, and the others are built for one torch or need a GPU.
UNUSABLE = {"torch", "torchvision", "torchaudio", "triton", *FOR_A_GPU}
#: It brings a gigabyte of Triton, so it is added only where a run without it leaves a doubt.
LIGER = "liger-kernel"


class _Floor(NamedTuple):
    """The oldest release of a library that runs on a current torch and on a CPU."""

    first: Version
    #: The release to use in place of an older one.
    replacement: Version
    #: A day by which `first` was out.
    day: datetime.date


_LIGHTNING = _Floor(Version("1.9"), Version("1.9.0"), datetime.date(2023, 1, 18))
FLOORS = {
    # Earlier ones need a tokenizers that has no wheel for Python 3.11.
    "transformers": _Floor(Version("4.22"), Version("4.26.0"), datetime.date(2023, 1, 25)),
    "deepspeed": _Floor(Version("0.8.2"), Version("0.8.3"), datetime.date(2023, 3, 21)),
    "accelerate": _Floor(Version("0.17"), Version("0.17.1"), datetime.date(2023, 3, 14)),
    "diffusers": _Floor(Version("0.12"), Version("0.12.1"), datetime.date(2023, 1, 28)),
    "lightning": _LIGHTNING,
    "pytorch-lightning": _LIGHTNING,
    "huggingface-hub": _Floor(Version("0.12"), Version("0.12.1"), datetime.date(2023, 1, 26)),
    "bitsandbytes": _Floor(Version("0.48"), Version("0.48.2"), datetime.date(2025, 10, 29)),
}
#: The first release of each framework that runs here.
FIRST = {"llamafactory": "0.8.0", "llmtuner": "0.1.0", "ms-swift": "1.5.4", "axolotl": "0.6.0"}
#: The first that has upper bounds on the libraries. Earlier ones would fit any report.
FIRST_WITH_BOUNDS = FIRST | {"ms-swift": "2.6", "axolotl": "0.7.0"}
#: It is new enough for torch, and still has that module.
WITH_PKG_RESOURCES = "setuptools==79.0.1"
#: What pytest needs. It overrules the upper bounds that packages such as mlflow have.
PACKAGING = "packaging>=24"
#: The libraries whose versions a report is about. The pins of any others may give way.
CORE = {*libraries.LIBRARIES, "pytorch-lightning", "lightning-fabric", "diffusers", *FRAMEWORKS}


def loads_any_class(stack: Stack) -> bool:
    """Whether the reporter's ``torch.load`` did not yet default to ``weights_only``."""
    return _was_before(stack, "torch", "2.6", datetime.date(2025, 1, 29))


def has_lenient_scheduler(stack: Stack) -> bool:
    """Whether a report's torch did not yet hold a scheduler to its optimizer's groups."""
    return _is_report(stack) and _was_before(stack, "torch", "2.10", datetime.date(2026, 1, 21))


def imports_dynamo_anywhere(stack: Stack) -> bool:
    """Whether a report's torch could still import Dynamo inside ``zero.Init``."""
    return _is_report(stack) and _was_before(stack, "torch", "2.13", datetime.date(2026, 7, 8))


def _is_report(stack: Stack) -> bool:
    return bool(stack.reported_date or stack.reported)


def _was_before(stack: Stack, name: str, release: str, release_day: datetime.date) -> bool:
    """Where the report gives no version, it had the newest of its day."""
    if reported := dict(stack.reported).get(name):
        return Version(reported) < Version(f"{release}.dev0")
    date = stack.reported_date or stack.date
    return bool(date and date < release_day)
