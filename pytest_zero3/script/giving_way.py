"""Changes a report's stack that cannot be built, as little as is needed."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_zero3.script.limits import CORE, FLOORS, PACKAGING
from pytest_zero3.script.needs import USUAL
from pytest_zero3.stacks import index
from pytest_zero3.stacks.environment import Builder
from pytest_zero3.stacks.spec import (
    BuildError,
    NetworkError,
    Pin,
    Stack,
)

#: How many releases of a package are tried in place of one that will not do.
_MOST_RELEASES = 3
_MOST_STEPS = 8
_UNBUILT = re.compile(r"Failed to build `([\w.-]+)==([\w.]+)`")
#: Scripts use this as they use the libraries, so a later release breaks them.
_ON_TOP = {"sentence-transformers"}


def workable(stack: Stack, loose: set[str], builder: Builder, say: Callable[[str], None]) -> Stack:
    """Let the date and the ``loose`` pins give way, as far as is needed for a set that resolves."""
    exact = {pin.name: pin for pin in stack.pins}
    # What a replacement needs may not have existed yet.
    days = sorted({floor.day for name, floor in FLOORS.items() if name in exact})
    raised: list[str] = []
    steps = 0
    while True:
        try:
            environment = builder.base(stack)
            break
        except NetworkError:
            raise
        except BuildError as error:
            if (other := _without_source_release(stack, str(error))) is not None:
                stack = other
                continue
            named = {canonicalize_name(word) for word in re.findall(r"[\w-]+", str(error))}
            if {"pytest", "packaging"} <= named and "packaging" not in exact:
                exact["packaging"] = Pin(Requirement(PACKAGING), stack.source)
                stack = replace(stack, pins=(*stack.pins, exact["packaging"]))
                continue
            blamed = sorted(loose.intersection(named).difference(raised))
            blamed = [name for name in blamed if name not in CORE] or blamed
            later = [day for day in days if stack.date and day > stack.date]
            # The conflict may be with a replacement of ours, and then the nearest release will do.
            is_ours = stack.too_old & named and not later and set(blamed) <= CORE
            unbuilt = _UNBUILT.search(str(error))
            blame = str(error) if is_ours else unbuilt[0] if unbuilt else ""
            if steps < _MOST_STEPS and (other := _stepped(stack, blame)):
                stack, steps = other, steps + 1
                continue
            if not (blamed or later) and (other := _without_usual(stack, say)):
                # What was pinned on the way may have been for their sake.
                stack = replace(other, pins=tuple(p for p in other.pins if p.name in exact))
                continue
            if not (blamed or later):
                tried = f", even with later {', '.join(raised)}" if raised else ""
                raise BuildError(
                    f"no set of these versions works together{tried}: {error}\n"
                    "replace a version with --with NAME==VERSION",
                    error.log,
                ) from None
            raised += blamed
            pins = tuple(_at_least(pin) if pin.name in blamed else pin for pin in stack.pins)
            if not blamed and stack.date:  # The libraries stay those of the report's day.
                pins = tuple(_of_day(pin, stack.date) for pin in pins)
                loose = loose | {pin.name for pin in pins if pin not in stack.pins}
            stack = replace(stack, pins=pins, date=stack.date if blamed else later[0])
    for name in dict.fromkeys([*raised, *(exact.keys() & CORE if steps else ())]):
        if (used := environment.versions[name]) not in exact[name].requirement.specifier:
            say(f"{exact[name].requirement} does not fit the rest, so {used} is used")
    return stack


def on_later_framework(
    stack: Stack, name: str, builder: Builder, say: Callable[[str], None]
) -> Stack | None:
    """The framework of a report's day may not fit its versions. Then those give way."""
    (taken,) = (pin for pin in stack.pins if pin.name == name)
    releases = [each for each in index.releases(name) if not each.yanked]
    out = (e for e in releases if not (e.date and stack.date and e.date > stack.date))
    fitting = [each.version for each in out if each.version in taken.requirement.specifier]
    later = [
        e for e in releases if fitting and e.version > fitting[-1] and not e.version.is_prerelease
    ]
    # Patch releases seldom widen their bounds, so the next series is tried too.
    series = [e for e in later if e.version.release[:2] > fitting[-1].release[:2]][:1]
    candidates = dict.fromkeys([*later[:_MOST_RELEASES], *series])
    # The report's versions are raised only if no candidate takes them as they are.
    for raises, release in product([False, True], candidates):
        own = replace(taken, requirement=Requirement(f"{name}=={release.version}"))
        others = (_at_least(pin) if raises else pin for pin in stack.pins)
        pins = tuple(own if pin.name == name else pin for pin in others)
        tried = replace(stack, pins=pins, date=max(filter(None, [stack.date, release.date])))
        try:
            tried, used = _past_source_releases(tried, builder)
        except NetworkError:
            raise
        except BuildError:
            continue
        raised = (p.name for p in stack.pins if used[p.name] not in p.requirement.specifier)
        changes = ", ".join(f"{each} {used[each]}" for each in raised)
        if changes:
            say(f"no release of {name} fits the report's versions, so these are used: {changes}")
        else:
            say(f"the {name} of the report's day does not fit, so {release.version} is used")
        return tried
    return None


def _past_source_releases(stack: Stack, builder: Builder) -> tuple[Stack, dict[str, str]]:
    """The stack without the releases that cannot be compiled, and its versions."""
    while True:
        try:
            return stack, builder.base(stack).versions
        except BuildError as error:
            if not (other := _without_source_release(stack, str(error))):
                raise
            stack = other


def _without_source_release(stack: Stack, error: str) -> Stack | None:
    """Pass over a release that had to be compiled and could not be, if nobody asked for it."""
    if not (found := _UNBUILT.search(error)):
        return None
    name = canonicalize_name(found[1])
    others = tuple(pin for pin in stack.pins if pin.name != name)
    before = [each for pin in stack.pins if pin.name == name for each in pin.requirement.specifier]
    if any(each.operator != "!=" for each in before):
        return None
    # If the release before fails too, wheels for this Python came only later.
    wish = Requirement(f"{name}>{before[0].version}" if before else f"{name}!={found[2]}")
    return replace(stack, pins=(*others, Pin(wish, stack.source)))


def _without_usual(stack: Stack, say: Callable[[str], None]) -> Stack | None:
    """Leave out the helpers that only an import asked for. The script may never call them."""
    usual = [p for p in stack.pins if p.name in USUAL.values() and not p.requirement.specifier]
    if not usual:
        return None
    say(f"no set works together, so these are left out: {', '.join(p.name for p in usual)}")
    return replace(stack, pins=tuple(pin for pin in stack.pins if pin not in usual))


def _stepped(stack: Stack, error: str) -> Stack | None:
    """The stack with the next release of the first library that the error names."""
    pins = {pin.name: pin for pin in stack.pins if pin.name in CORE - stack.too_old}
    for name in filter(pins.get, re.findall(r"([\w-]+)==", error)):
        pin, releases = pins[name], [e.version for e in index.releases(name) if not e.yanked]
        own = list(pin.requirement.specifier.filter(releases))
        for later in (each for each in releases if own and each > own[-1]):
            moved = replace(pin, requirement=Requirement(f"{name}=={later}"))
            return replace(stack, pins=tuple(moved if p is pin else p for p in stack.pins))
    return None


def _of_day(pin: Pin, day: datetime.date) -> Pin:
    """Pin a library that has no version yet to its newest release on that day."""
    if pin.name not in CORE | _ON_TOP or pin.requirement.specifier or pin.requirement.url:
        return pin
    out = index.final_releases(pin.name, day)
    return replace(pin, requirement=Requirement(f"{pin.name}=={out[-1]}")) if out else pin


def _at_least(pin: Pin) -> Pin:
    return replace(pin, requirement=Requirement(str(pin.requirement).replace("==", ">=")))
