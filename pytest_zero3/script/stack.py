"""Builds the stack for a report's versions. Those that it does not name are taken from its date."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_zero3 import libraries
from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error
from pytest_zero3.patching.registry import INTERPRETER
from pytest_zero3.script import days, tracebacks, traced, versions
from pytest_zero3.script.command import Command
from pytest_zero3.script.giving_way import on_later_framework, workable
from pytest_zero3.script.limits import (
    CORE,
    FIRST,
    FIRST_WITH_BOUNDS,
    FLOORS,
    FOR_A_GPU,
    LIGER,
    PACKAGING,
    UNUSABLE,
    WITH_PKG_RESOURCES,
)
from pytest_zero3.script.needs import FRAMEWORKS, Needs
from pytest_zero3.stacks import distributions, files, index
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.environment import Builder, Environment
from pytest_zero3.stacks.spec import (
    BUILT_FOR_ONE_TORCH,
    INSTALLED,
    BuildError,
    NetworkError,
    Override,
    Pin,
    Stack,
    parse_overrides,
)

#: What these need for training, although they do not require it.
_COMPANIONS = {"transformers": "accelerate", "axolotl": "bitsandbytes", "diffusers": "transformers"}
#: What these get in place of their own pins, which do not run here.
_IN_PLACE = {LIGER: [INTERPRETER], "axolotl": [INTERPRETER, PACKAGING]}
#: Until then libraries imported setuptools' ``pkg_resources`` without requiring it.
_PKG_RESOURCES_WAS_USUAL = datetime.date(2024, 7, 1)
#: Until then ms-swift took a modelscope that pins a setuptools too old for torch.
_SWIFT_3 = datetime.date(2024, 12, 23)
#: In between, many packages had no bound on numpy and failed on its new release.
_NUMPY_2, _NUMPY_2_WAS_USUAL = datetime.date(2024, 6, 16), datetime.date(2024, 7, 16)


@contextlib.contextmanager
def built(
    name: str | None,
    report: Path | None,
    requirements: Sequence[str],
    posted: Command,
    cwd: Path,
    say: Callable[[str], None],
    status: Callable[[str], None] = lambda text: None,
) -> Iterator[Environment | None]:
    """The environment for ``--stack``, ``--versions`` and ``--with``, held in the cache.

    It is None where the installed versions will do.
    """
    needs = Needs.of(posted, cwd)
    is_here = all(map(libraries.version, needs.named & FRAMEWORKS))
    if is_here and not (name or report or requirements):
        yield None
        return
    overrides = parse_overrides([requirements] if isinstance(requirements, str) else requirements)
    with Cache() as cache:
        builder = Builder(cache, status)
        stack = choose(name, report, overrides, needs, builder, say)
        overrides = (*map(Override.parse, _in_place(_by_name(overrides))), *overrides)
        environment = builder.build(stack, overrides)
        for note in environment.notes():
            say(note)
        yield environment


def choose(
    name: str | None,
    report: Path | None,
    overrides: Sequence[Override],
    needs: Needs,
    builder: Builder,
    say: Callable[[str], None],
) -> Stack:
    """Combine the stack ``name`` with the versions in ``report``. ``say`` is told what was read."""
    stacks = files.choose(None, [name]) if name else [INSTALLED]
    if len(stacks) > 1:
        raise Zero3Error(f"--stack {name} has {len(stacks)} stacks; name just one")
    base = stacks[0]
    found = versions.read(posted := pasted.read(report) if report else "")
    imports = needs.packages(found)
    for framework in sorted(imports & needs.checked_out):
        if found.posted and not _running_releases(framework, found.posted):
            say(f"this checkout of {framework} is older than its releases, so none is installed")
            imports.remove(framework)
    wanted = {*versions.KNOWN, *imports} - ({*FRAMEWORKS, "diffusers"} - imports)
    # --with overrides the report, also where the report's own version cannot be installed.
    replaced = _by_name(overrides)
    pins: dict[str, Pin] = {}
    dates: list[datetime.date] = []
    if unread := days.unread(posted):
        say(unread)
    if report:
        for line in describe(report, found, wanted):
            say(line)
        pins, dates = _pins(report, found, wanted - replaced.keys(), say)
    for framework in sorted(imports & FRAMEWORKS - pins.keys()):
        # It has narrow bounds on the other libraries, so they are resolved together with it.
        if pins or name or framework in replaced or not libraries.version(framework):
            wish = replaced.get(canonicalize_name(framework)) or Requirement(framework)
            pins[framework] = Pin(wish, framework)
            if not (wish.specifier or wish.url):  # The first releases had no bounds, so fit all.
                first = _first_to_try(framework, found.posted)
                pins[framework] = Pin(Requirement(f"{framework}>={first}"), framework)
            if found.posted and not wish.specifier:
                dates.append(found.posted)
            elif wish.specifier or not (dates or base.date):
                dates += filter(None, [_newest(wish).date])
    said = tuple((name, str(mention.version)) for name, mention in found.first.items())
    if not pins and found.posted and not name:
        dates = [found.posted]
    elif not pins:
        if report:
            say(f"no version in {report} can be used, so the stack is '{base.name}'")
        if report and not unread:
            say("for the releases of the report's day, add a line to it such as: date: 2025-02-07")
        return replace(base, reported=said)
    source = str(report or " and ".join(pins))
    gaps = {*imports, *(_COMPANIONS[each] for each in {*imports, *pins} & _COMPANIONS.keys())}
    # A layer over the finished stack could not move what these depend on.
    gaps |= {n for n, each in replaced.items() if not (each.specifier or each.url or n in CORE)}
    # People keep an old deepspeed under new libraries, so alone it does not date those.
    if (
        found.posted
        and pins.keys() & CORE == {"deepspeed"}
        and gaps & CORE - pins.keys() - UNUSABLE
    ):
        dates.append(found.posted)
    date = base.date or max(dates, default=None)
    kept = {pin.name: pin for pin in base.pins}
    if date and date < (_SWIFT_3 if "ms-swift" in pins else _PKG_RESOURCES_WAS_USUAL):
        kept["setuptools"] = Pin(Requirement(WITH_PKG_RESOURCES), source)
    if date and _NUMPY_2 <= date < _NUMPY_2_WAS_USUAL:
        kept.setdefault("numpy", Pin(Requirement("numpy<2"), source))
    if date and date < FLOORS["huggingface-hub"].day and "transformers" in {*gaps, *pins}:
        gaps.add("huggingface-hub")
    gaps = ({"deepspeed"} | gaps) - UNUSABLE - pins.keys() - kept.keys()
    told: dict[str, Version] = {}
    if (frames := tracebacks.first_traceback(posted)) and (day := found.posted or date):
        # A framework may be all that the command imports.
        unnamed = (gaps | CORE - pins.keys() - kept.keys()) - replaced.keys()
        told = traced.releases_in(frames, unnamed, day, bool(found.posted), builder.cache, say)
    for gap in sorted(gaps | told.keys()):
        floor = FLOORS.get(gap)
        text = f"{gap}=={floor.replacement}" if floor and date and date < floor.day else gap
        text = f"{gap}=={told[gap]}" if gap in told else text
        kept[gap] = Pin(Requirement(text), f"{source}: {gap}")
    for own in map(Requirement, _in_place({*gaps, *pins, *replaced})):
        kept[own.name] = Pin(own, source)
    without = base.without | (BUILT_FOR_ONE_TORCH if pins.keys() & FRAMEWORKS else set())
    without |= FOR_A_GPU - replaced.keys() - kept.keys()
    stack = Stack(Path(source).name, tuple((kept | pins).values()), date, without, source=source)
    too_old = {
        name
        for name, floor in FLOORS.items()
        if name not in replaced
        and (
            found.first[name].version < floor.first
            if name in found.first
            else date and date < floor.day
        )
    }
    stack = replace(stack, too_old=frozenset(too_old), reported=said, reported_date=date)
    stack = replace(stack, traced=frozenset(told))
    loose = {
        n
        for n in pins
        if n not in CORE or (n in found.first and found.first[n].version.is_devrelease)
    } | told.keys()
    try:
        stack = workable(stack, loose, builder, say)
    except NetworkError:
        raise
    except BuildError as error:
        unknown = pins.keys() - found.first.keys() if report else set()
        builds = sorted((loose | unknown) & FRAMEWORKS - replaced.keys())
        if not (builds and (later := on_later_framework(stack, builds[0], builder, say))):
            raise error from None
        stack = later
    if stack.date:
        say(f"the gaps are filled as of {stack.date}")
    return stack


def _in_place(packages: Collection[str]) -> list[str]:
    """A torch for GPUs comes with the Triton that it needs."""
    wanted = {each for name in packages for each in _IN_PLACE.get(name, ())}
    if wanted and "triton" in distributions.closure("torch", distributions.installed_here()):
        wanted.discard(INTERPRETER)
    return sorted(wanted)


def _running_releases(framework: str, day: datetime.date) -> list[Version]:
    """Those of that day that run here. A checkout gets the packages that one of them requires."""
    out = index.final_releases(framework, day)
    return [each for each in out if each >= Version(FIRST[framework])]


def _first_to_try(framework: str, day: datetime.date | None) -> Version:
    """The first release that has bounds, or that of the report's day if it is older and runs."""
    bounded = Version(FIRST_WITH_BOUNDS[framework])
    out = _running_releases(framework, day) if day else [bounded]
    return min(bounded, max(out, default=Version(FIRST[framework])))


def _by_name(overrides: Sequence[Override]) -> dict[str, Requirement]:
    """The overrides that name a package, as a path does not."""
    targets = (each.target for each in overrides)
    return {canonicalize_name(each.name): each for each in targets if isinstance(each, Requirement)}


def _newest(requirement: Requirement) -> index.Release:
    fitting = [
        each
        for each in index.releases(requirement.name)
        if each.version in requirement.specifier and not (each.yanked or each.version.is_prerelease)
    ]
    return fitting[-1] if fitting else index.earliest(requirement)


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
        if name in UNUSABLE:
            say(f"{name} {mention.version} is not installed: the torch that is here is used")
            continue
        origin, version = f"{report}:{mention.line}", mention.version
        if (floor := FLOORS.get(name)) and version < floor.first:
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
    return pins, dates or ([found.posted] if found.posted and floor_days else floor_days)


def _release(name: str, version: Version) -> index.Release:
    known = index.releases(name)
    if exact := [release for release in known if release.version == version]:
        return exact[0]
    # People say 16.7 for 0.16.7.
    shortened = [each for each in known if each.version.release == (0, *version.release)]
    if shortened and version > known[-1].version:
        return shortened[-1]
    # A build from git carries the number of the next release, and grew from the one before.
    earlier = [each for each in known if each.version < version and not each.version.is_prerelease]
    if version.is_devrelease and earlier:
        return earlier[-1]
    return index.earliest(Requirement(f"{name}=={version}{'.*' * (len(version.release) == 2)}"))
