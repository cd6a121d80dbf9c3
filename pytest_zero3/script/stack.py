"""Builds the stack for a report's versions. Those that it does not name are taken from its date."""

from __future__ import annotations

import ast
import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script import versions
from pytest_zero3.stacks import distributions, files, index
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.environment import Builder, Environment
from pytest_zero3.stacks.spec import (
    INSTALLED,
    BuildError,
    NetworkError,
    Override,
    Pin,
    Stack,
    parse_overrides,
)

#: The torch installed here is shared, and these are built for one torch or need a GPU.
_UNUSABLE = {
    "torch",
    "torchvision",
    "torchaudio",
    "flash-attn",
    "xformers",
    "triton",
    "apex",
    "vllm",
}


class _Floor(NamedTuple):
    """The oldest release of a library that runs on a current torch and on a CPU."""

    first: Version
    #: The release to use in place of an older one.
    replacement: Version
    #: A day by which `first` was out.
    day: datetime.date


_FLOORS = {
    "deepspeed": _Floor(Version("0.16"), Version("0.16.4"), datetime.date(2024, 11, 27)),
    "accelerate": _Floor(Version("1.0.1"), Version("1.1.0"), datetime.date(2024, 10, 13)),
    "lightning": _Floor(Version("2.2"), Version("2.2.0"), datetime.date(2024, 2, 8)),
    "bitsandbytes": _Floor(Version("0.48"), Version("0.48.2"), datetime.date(2025, 10, 29)),
}
#: What these need for training, although they do not require it.
_COMPANIONS = {"transformers": "accelerate"}


@contextlib.contextmanager
def built(
    name: str | None,
    report: Path | None,
    requirements: Sequence[str],
    script: Path,
    say: Callable[[str], None],
    status: Callable[[str], None] = lambda text: None,
) -> Iterator[Environment]:
    """The environment for ``--stack``, ``--versions`` and ``--with``, held in the cache."""
    overrides = parse_overrides([requirements] if isinstance(requirements, str) else requirements)
    with Cache() as cache:
        builder = Builder(cache, status)
        environment = builder.build(
            choose(name, report, overrides, script, builder, say), overrides
        )
        for note in environment.notes():
            say(note)
        yield environment


def choose(
    name: str | None,
    report: Path | None,
    overrides: Sequence[Override],
    script: Path | None,
    builder: Builder,
    say: Callable[[str], None],
) -> Stack:
    """Combine the stack ``name`` with the versions in ``report``. ``say`` is told what was read."""
    stacks = files.choose(None, [name]) if name else [INSTALLED]
    if len(stacks) > 1:
        raise Zero3Error(f"--stack {name} has {len(stacks)} stacks; name just one")
    base = stacks[0]
    if report is None:
        return base
    source = script.read_bytes() if script else b""
    found = versions.read(pasted.read(report))
    imports = _imported_packages(source, found)
    wanted = {*versions.KNOWN, *imports}
    for line in describe(report, found, wanted):
        say(line)
    # --with overrides the report, also where the report's own version cannot be installed.
    replaced = {
        canonicalize_name(o.target.name) for o in overrides if isinstance(o.target, Requirement)
    }
    pins, dates = _pins(report, found, wanted - replaced, say)
    if not pins:
        say(f"no version in {report} can be used, so the stack is '{base.name}'")
        return base
    gaps = {*imports, *(_COMPANIONS[each] for each in {*imports, *pins} & _COMPANIONS.keys())}
    if b"BitsAndBytesConfig" in source:
        gaps.add("bitsandbytes")
    date = base.date or max(dates, default=None)
    kept = {pin.name: pin for pin in base.pins}
    for gap in sorted(({"deepspeed"} | gaps) - _UNUSABLE - pins.keys() - kept.keys()):
        floor = _FLOORS.get(gap)
        wish = f"{gap}=={floor.replacement}" if floor and date and date < floor.day else gap
        kept[gap] = Pin(Requirement(wish), f"{report}: {gap}")
    stack = Stack(
        report.name, tuple((kept | pins).values()), date, base.without, source=str(report)
    )
    try:
        builder.base(stack)
    except NetworkError:
        raise
    except BuildError as error:
        if not date or date >= _FLOORS["deepspeed"].day:
            raise BuildError(
                f"{error}\nreplace a version with --with NAME==VERSION", error.log
            ) from None
        # What deepspeed needs may not have existed yet.
        stack = replace(stack, date=_FLOORS["deepspeed"].day)
    if stack.date:
        say(f"the gaps are filled as of {stack.date}")
    return stack


def describe(report: Path, found: versions.Versions, wanted: set[str]) -> list[str]:
    shown = [each for each in found.first.values() if each.name in wanted]
    lines = [
        f"{report} says: " + (", ".join(f"{m.name} {m.version}" for m in shown) or "no version")
    ]
    for other in found.conflicts:
        if other.name in wanted:
            first = found.first[other.name]
            lines.append(
                f"conflict: {first.name} is {first.version} on line {first.line} and "
                f"{other.version} on line {other.line}; the first is taken, unless you add "
                f"--with {other.name}=={other.version}"
            )
    return lines


def _pins(
    report: Path, found: versions.Versions, wanted: set[str], say: Callable[[str], None]
) -> tuple[dict[str, Pin], list[datetime.date]]:
    pins: dict[str, Pin] = {}
    dates: list[datetime.date] = []
    floor_days: list[datetime.date] = []
    for name, mention in found.first.items():
        if name not in wanted:
            continue
        if name in _UNUSABLE:
            say(f"{name} {mention.version} is not installed: the torch that is here is used")
            continue
        origin, version = f"{report}:{mention.line}", mention.version
        if (floor := _FLOORS.get(name)) and version < floor.first:
            say(f"{name} {version} is too old to run here, so {floor.replacement} is used")
            pins[name] = Pin(Requirement(f"{name}=={floor.replacement}"), origin)
            floor_days.append(floor.day)
            continue
        try:
            release = _release(name, version)
        except BuildError as error:
            raise type(error)(f"{origin}: {error}") from None
        if release.version != version:
            say(f"{name} {version} is no release, so {release.version} is used")
        pins[name] = Pin(Requirement(f"{name}=={release.version}"), origin)
        dates += filter(None, [release.date])
    return pins, dates or floor_days


def _release(name: str, version: Version) -> index.Release:
    known = index.releases(name)
    if exact := [release for release in known if release.version == version]:
        return exact[0]
    # A build from git carries the number of the next release, and grew from the one before.
    earlier = [each for each in known if each.version < version and not each.version.is_prerelease]
    if version.is_devrelease and earlier:
        return earlier[-1]
    return index.earliest(Requirement(f"{name}=={version}{'.*' * (len(version.release) == 2)}"))


def _imported_packages(source: bytes, found: versions.Versions) -> set[str]:
    """The packages that a script imports, of those that are known, installed or listed.

    A guess from a module's name could install a stranger's package.
    """
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Running it gives the better message.
        return set()
    modules = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    modules |= {n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level}
    tops = {module.partition(".")[0] for module in modules}
    named = {canonicalize_name(top) for top in tops} & {*versions.KNOWN, *found.first}
    installed = distributions.installed_here()
    installed.pop(distributions.PLUGIN, None)
    return {
        *named,
        *(name for name, each in installed.items() if tops.intersection(each.modules())),
    }
