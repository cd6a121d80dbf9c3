"""What a run's stack turned out to lack, of the packages that are safe to add without asking."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_zero3.errors import is_import_error
from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.output.status import Status
from pytest_zero3.script.ending import Failure
from pytest_zero3.script.limits import LIGER, WITH_PKG_RESOURCES
from pytest_zero3.script.needs import FRAMEWORKS, USUAL
from pytest_zero3.script.run import ScriptRun

_LIBRARIES = {*LIBRARIES, "diffusers"} - {"torch"}
#: Libraries ask for these only once a model or an option needs them.
_OPTIONAL = (
    *("torchvision", "timm", "qwen-vl-utils", "av", "decord", "num2words", "protobuf"),
    *("rouge-chinese", "datasets", "bitsandbytes", "qwen-omni-utils", "soundfile", "audioread"),
    *("msgspec", "json-repair", "badam", "galore-torch", "apollo-torch", "adam-mini"),
    *("requests", "librosa", LIGER),
)
#: By the name of the package, and by that of its module.
_PACKAGES: dict[str, str] = {name: name for name in (*_LIBRARIES, *_OPTIONAL, *USUAL.values())}
_PACKAGES |= {canonicalize_name(module): name for module, name in USUAL.items()}
#: How Python and the libraries name what is missing.
_NAMED = re.compile(
    r"(?:No module named|metadata was found for|pip install(?: -U| --upgrade)?"
    r"|(?:requires|install) the)\s+(?:The )?[`'\"]?([\w-]+)"
)
_PACKAGE = re.compile(r"-packages/(\w+)/")
#: How a library refuses another's release, as transformers does with ``require_version``.
_DEMANDED = re.compile(
    r"(?:^|requires `|pip install -U ')([\w-]+)((?:[<>=!]=?[\d.]+(?:dev\d)?,?)+)"
    r"(?:[`']| is required for a normal functioning)"
)
_NEWER_NUMPY = re.compile(r"requires NumPy ([\d.]+) or newer")
_UNKNOWN = re.compile(
    r"^ImportError: cannot import name '\w+' from '(\w+)|^ModuleNotFoundError: [\w ]+'(\w+)\."
    r"|^AttributeError: module '?(\w+)\S* has no attribute"
)
#: An argument or a model type that a release lacks, and the packages that it may be meant for.
_REFUSALS = {
    r"^Zero3Error: transformers \S+ has no model type": {"transformers"},
    r"^ValueError: Template \S+ does not exist": {"llamafactory", "llmtuner"},
    r"^ImportError: Please install trl from source": {"trl"},
    r"^TypeError: Accelerator\.\S+ got an unexpected keyword": {"accelerate"},
    r"^TypeError: LoraConfig\S+ got an unexpected keyword": {"peft"},
    r"^TypeError: (?!Lora)\w+(Config|Trainer)\S+ got an unexpected keyword": {"trl"},
    r"^ValueError: (Some [\w ]+ not used by the HfArgumentParser|remaining_argv)": {
        "trl",
        *FRAMEWORKS,
    },
}
#: torchvision 0.28.1 is built for torch 2.13.1.
_VISION_AHEAD = 15


def complaints(runs: Iterable[ScriptRun]) -> list[str]:
    """What the runs that are not sound said of packages, each as ``Type: message``."""
    said = []
    for run in (each for each in runs if each.verdict.status != Status.SOUND):
        lacked = (event["module"] for event in run.job.events() if event["kind"] == "lacks")
        said += [f"ModuleNotFoundError: No module named '{module}'" for module in lacked]
        if failure := run.verdict.failure:
            error = f"{failure.type}: {failure.message}"
            is_complaint = _is_absent(failure) or "pip install" in error or outgrown([error])
            said += [error] if is_complaint else []
    return said


def unimportable(failure: Failure) -> str | None:
    """The installed package that raised while the script imported it, as for too new a torch."""
    files = [frame[0] for frame in failure.stack if frame[2] == "<module>"]
    imported = map(_PACKAGE.search, files[1:])  # The first is the script, which may be installed.
    names = [canonicalize_name(each[1]) for each in imported if each]
    is_ours = failure.type == "Zero3Error"
    return names[-1] if names and not (is_ours or _is_absent(failure)) else None


def importer(failure: Failure) -> set[str]:
    """The installed package whose own line raised, if any."""
    places = (_PACKAGE.search(frame[0]) for frame in failure.stack[-1:])
    return {canonicalize_name(each[1]) for each in places if each}


def misfitting(failure: Failure) -> set[str]:
    """The packages that lack a name or an argument that they were asked for."""
    names = too_old([f"{failure.type}: {failure.message}"])
    if failure.type == "TypeError" and "unexpected keyword argument" in failure.message:
        called = (_PACKAGE.search(frame[0]) for frame in failure.stack)
        names |= {canonicalize_name(each[1]) for each in called if each}
    return names


def _is_absent(failure: Failure) -> bool:
    return failure.type == "PackageNotFoundError" or is_import_error(failure.type, failure.message)


def requirements(
    said: Iterable[str],
    used: Mapping[str, str],
    chosen: Collection[str],
    listed: Mapping[str, str] | None = None,
) -> list[str]:
    """What to give ``--with`` next.

    ``chosen`` are the packages that it has already, and ``listed`` the project's own requirements.
    """
    names, wanted = set(), dict[str, str]()
    for complaint in said:
        for word in map(canonicalize_name, _NAMED.findall(complaint)):
            names.add(_PACKAGES.get(word, ""))
            if listed and word in listed and word not in _PACKAGES and word not in used:
                wanted[word] = listed[word]
        if "No module named 'pkg_resources'" in complaint:
            wanted["setuptools"] = WITH_PKG_RESOURCES
        demand = _DEMANDED.search(complaint.partition(": ")[2])
        if demand and (name := _PACKAGES.get(canonicalize_name(demand[1]))):
            wanted[name] = name + demand[2]
        if demand := _NEWER_NUMPY.search(complaint):
            wanted["numpy"] = f"numpy>={demand[1]}"
    # These are asked for one after another, and each would cost a run.
    names |= {"nltk", "rouge-chinese"} if "jieba" in names and "llamafactory" in used else set()
    if names & {"torchvision", "qwen-vl-utils"} and "ms-swift" in used:
        names |= {"torchvision", "qwen-vl-utils"}
    if "qwen-omni-utils" in names:  # It imports these without requiring them.
        names |= {"torchvision", "audioread"}
    wanted |= {name: name for name in names - {"", *used}}
    if "torchvision" in wanted:
        torch = Version(used["torch"])
        wanted["torchvision"] = f"torchvision==0.{torch.minor + _VISION_AHEAD}.{torch.micro}"
    return [wanted[name] for name in sorted(wanted.keys() - set(chosen))]


def outgrown(said: Sequence[str]) -> set[str]:
    """The libraries of which a script wants a name or an argument that this release lacks."""
    return (too_old(said) & (_LIBRARIES | FRAMEWORKS)).union(*map(_refused_by, said))


def too_old(said: Sequence[str]) -> set[str]:
    """The packages, helpers too, that lack a name or a module."""
    found = filter(None, map(_UNKNOWN.search, said))
    return {canonicalize_name(each[1] or each[2] or each[3]) for each in found}


def _refused_by(complaint: str) -> set[str]:
    return next((names for sign, names in _REFUSALS.items() if re.search(sign, complaint)), set())
