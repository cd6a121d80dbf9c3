"""Resolves a stack's pins and date, and any overrides, to exact versions with uv."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_zero3.compat import tomllib
from pytest_zero3.stacks import index, uv
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.distributions import PLUGIN, Distribution, applicable, closure, unmet
from pytest_zero3.stacks.interpreter import Interpreter
from pytest_zero3.stacks.layout import PACKAGE
from pytest_zero3.stacks.spec import UNDATED, BuildError, NetworkError, Pin, Stack

#: These run the tests, so they keep the installed versions whatever the date.
_TOOLS = ("pytest", "hypothesis")
#: What a current torch needs beyond its metadata: it has generics with default arguments.
_UNSTATED = [Requirement("typing-extensions>=4.12")]
#: Packages pin these to releases that pytest or a current torch does not take. A stack's pin wins.
_OVERRULED = ("setuptools", "packaging", "triton", "bitsandbytes")


@dataclass(frozen=True)
class Lock:
    #: Package name to ``name==version`` or ``name @ url``.
    lines: dict[str, str]
    #: The packages that are newer than the stack's date.
    late: list[str]


def plugin_requirements(here: Mapping[str, Distribution], python: Interpreter) -> list[Requirement]:
    """The plugin's requirements, which every stack needs. torch is shared, and so left out."""
    if PLUGIN not in here:
        raise BuildError(f"{PLUGIN} is not installed, so no stack can load it; pip install it")
    requirements = here[PLUGIN].requirements(**python.markers)
    if (checkout := PACKAGE.parent / "pyproject.toml").is_file():
        # Stacks run the live code of an editable install, which its metadata may lag behind.
        project = tomllib.loads(checkout.read_text(encoding="utf-8")).get("project", {})
        if project.get("name") == PLUGIN:
            requirements = applicable(project["dependencies"], **python.markers)
    wanted = {r.name: r for r in requirements if r.name != "torch"}
    for name in _TOOLS:
        if name in here and here[name].from_index:
            # The installed release may not support another Python.
            wanted[name] = Requirement(
                f"{name}{'==' if python.is_ours else '<='}{here[name].version}"
            )
    return list(wanted.values())


def resolve_stack(
    stack: Stack, here: Mapping[str, Distribution], cache: Cache, python: Interpreter
) -> Lock:
    """Resolve a stack as of its date, then add pytest and Hypothesis in the installed versions.

    A package is raised past the date only where those or the shared torch require it.
    """
    pinned = {pin.name for pin in stack.pins}
    lacks_torch = "torch" not in {*python.installed, *stack.without}
    own_torch = "torch" in pinned or (lacks_torch and not python.is_ours)
    if lacks_torch and not own_torch:
        raise BuildError("torch is not installed here, so none can be shared; install or pin it")
    absent = {*stack.without, PLUGIN, *([] if own_torch else ["torch"])}
    needs = [r for r in plugin_requirements(here, python) if r.name not in pinned | absent]
    roots = [str(pin.requirement) for pin in stack.pins]
    dated_roots = roots + [r.name for r in needs if r.name not in _TOOLS]
    dated_roots += ["torch"] if own_torch else []
    bounded = (pin for pin in stack.pins if pin.requirement.specifier)
    forced = [str(pin.requirement) for pin in bounded if pin.name in _OVERRULED]
    compile_ = partial(_compile, cache, python=python.executable, force=forced)
    late: list[str] = []
    try:
        try:
            dated = compile_(dated_roots, absent, date=stack.date)
        except NetworkError:
            raise
        except BuildError:
            first = {pin.name: release_date(pin) for pin in stack.pins}
            late = [name for name, day in first.items() if day and stack.date and day > stack.date]
            if not late:
                raise
            dated = compile_(dated_roots, absent, date=stack.date, undated=late)

        if not python.is_ours:  # The last step takes the lowest releases that it may.
            tools = compile_([str(r) for r in needs if r.name in _TOOLS], absent)
            needs = [Requirement(tools[r.name]) if r.name in _TOOLS else r for r in needs]
        if not own_torch:
            shared = closure("torch", python.installed)
            needs += [
                requirement
                for name, distribution in shared.items()
                if name not in dated
                for requirement in distribution.requirements()
                if requirement.name in dated.keys() - pinned
            ]
            needs += [each for each in _UNSTATED if each.name in dated.keys() - pinned]
        floors = [
            line if name in pinned or " @ " in line else line.replace("==", ">=")
            for name, line in dated.items()
            if name in pinned or name not in _TOOLS
        ]
        # A URL must be given once, and `floors` has it with its commit.
        extras = [str(pin.requirement) for pin in stack.pins if not pin.requirement.url]
        lines = compile_([*floors, *extras, *map(str, needs)], absent, lowest=True)
    except _BadPin:
        raise
    except BuildError as error:
        raise blame(error, stack.pins, stack.source) from None
    return Lock(lines, sorted({*late, *(n for n in lines if lines[n] != dated.get(n))}))


def resolve_overrides(
    pins: Sequence[Pin],
    base: Mapping[str, Distribution],
    cache: Cache,
    *,
    date: datetime.date | None,
    late: Collection[str],
    without: Collection[str],
    python: str,
) -> dict[str, str]:
    """Resolve `pins` over the packages of `base`, and return the lock lines that differ from it.

    What other packages ask of an overridden one is ignored. A package that cannot live with a
    forced one, as datasets with another huggingface_hub, moves too.
    """
    overridden = {pin.name for pin in pins}
    fixed = {name for name, found in base.items() if not found.from_index}
    absent = {"torch", PLUGIN, *without, *fixed} - overridden
    current = {n: f"{n}=={d.version}" for n, d in base.items() if n not in absent | overridden}
    requirements = [str(pin.requirement) for pin in pins]
    movers: set[str] = set()
    while True:
        try:
            lines = _compile(
                cache,
                [*requirements, *sorted(movers)],
                absent,
                date=date,
                undated=(set(late) - overridden) | (UNDATED & overridden),
                prefer=current.values(),
                force=requirements,
                python=python,
            )
        except BuildError as error:
            if not isinstance(error, NetworkError):
                for pin in pins:
                    release_date(pin)
            raise blame(error, pins, ", ".join(pin.origin for pin in pins)) from None
        changed = {name: line for name, line in lines.items() if line != current.get(name)}
        forced = {
            name: line.partition("==")[2]
            for name, line in changed.items()
            if name not in overridden and " @ " not in line
        }
        broken = {found.name for found, _ in unmet(base, forced)} - lines.keys() - absent
        if not broken:
            return changed
        movers |= broken


class _BadPin(BuildError):
    """A pin that no release meets. The message already names the file and the key."""


def release_date(pin: Pin) -> datetime.date | None:
    """The first day on which `pin` could be met, if an index tells. Raises if it never could."""
    if pin.requirement.url:
        return None
    try:
        return index.earliest(pin.requirement).date
    except NetworkError:
        return None
    except BuildError as error:
        raise _BadPin(f"{pin.origin}: {error}") from None


def known_date(pin: Pin) -> datetime.date | None:
    """Like `release_date`, but never raises: uv may know further indexes, so it decides."""
    try:
        return release_date(pin)
    except BuildError:
        return None


def blame(error: BuildError, pins: Iterable[Pin], fallback: str) -> BuildError:
    """Prefix `error` with the file and keys of the pins that it mentions, or with `fallback`."""
    words = {canonicalize_name(word.strip(".")) for word in re.findall(r"[\w.-]+", str(error))}
    origins = [pin.origin for pin in pins if pin.name in words] or [fallback]
    file = origins[0].partition(": ")[0] + ": "
    where = ", ".join([origins[0], *(origin.removeprefix(file) for origin in origins[1:])])
    cause = re.sub(r"^No solution found when resolving dependencies:?", "conflict:", str(error))
    return type(error)(f"{where}: {cause}", error.log)


def _compile(
    cache: Cache,
    requirements: Iterable[str],
    absent: Iterable[str],
    *,
    python: str,
    date: datetime.date | None = None,
    undated: Iterable[str] = (),
    prefer: Iterable[str] = (),
    force: Iterable[str] = (),
    lowest: bool = False,
) -> dict[str, str]:
    """Run ``uv pip compile`` once, and return a lock line for each package.

    `absent` packages are kept out, and `undated` ones may be newer than `date`. uv keeps the
    `prefer` versions where it can. `force` replaces what any package asks of the same name.
    """
    never = [f"{name}; sys_platform == 'never'" for name in sorted(absent)]
    options = ["--resolution=lowest-direct"] if lowest else []
    if date:
        options.append(f"--exclude-newer={date}T23:59:59Z")
        options += [f"--exclude-newer-package={name}=2999-01-01T00:00:00Z" for name in undated]
    with cache.scratch() as folder:
        # uv keeps the versions that it finds in its output file, where it can.
        texts = {"wanted.in": requirements, "forced.in": [*never, *force], "lock.txt": prefer}
        for name, lines in texts.items():
            (folder / name).write_text("\n".join(lines), encoding="utf-8")
        uv.run(
            *("pip", "compile", "wanted.in", "--overrides=forced.in", "--output-file=lock.txt"),
            *("--no-header", "--no-annotate", "--no-sources", "--quiet"),
            *("--python", python, *options),
            cwd=folder,
        )
        lines = (folder / "lock.txt").read_text(encoding="utf-8").splitlines()
    return {canonicalize_name(Requirement(line).name): line for line in lines if line[:1].isalnum()}
