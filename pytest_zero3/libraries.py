"""Which libraries are installed, found without importing them."""

from __future__ import annotations

from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from pytest_zero3.errors import Zero3Error

#: The libraries whose versions are always shown.
LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "trl", "lightning")


@cache
def version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def installed() -> dict[str, str]:
    return {name: found for name in LIBRARIES if (found := version(name))}


def satisfied(requirement: str) -> bool:
    wanted = Requirement(requirement)
    return (found := version(wanted.name)) is not None and _allows(wanted, found)


def may_be_satisfied(requirement: str) -> bool:
    """Also true for a pre-release next to a release that would satisfy it.

    A project numbers its main branch after the last release, whatever the next will be called: the
    code of 0.15.0 was once 0.14.1.dev0, and later became 0.15.1.dev0.
    """
    wanted = Requirement(requirement)
    if satisfied(requirement) or not is_prerelease(requirement):
        return satisfied(requirement)
    major, minor, patch = (*Version(version(wanted.name) or "").release, 0, 0)[:3]
    if patch:
        near = [(minor, patch - 1), (minor, patch), (minor + 1, 0)]
    else:
        near = [(minor, 0), *([(minor - 1, 0)] if minor else [])]
    return any(_allows(wanted, f"{major}.{second}.{third}") for second, third in near)


def _allows(wanted: Requirement, found: str) -> bool:
    # By PEP 440, 5.0.0rc1 is neither <5 nor >=5. Here it is below, as it came before.
    return all(
        Version(found) < Version(each.version)
        if each.operator == "<"
        else each.contains(found, prereleases=True)
        for each in wanted.specifier
    )


def is_prerelease(requirement: str) -> bool:
    """Whether the package that it names is installed from a commit or a release candidate."""
    found = version(Requirement(requirement).name)
    return found is not None and Version(found).is_prerelease


def any_is_unreleased() -> bool:
    """Whether any of the libraries under test is a pre-release, or comes from a folder or a URL."""
    names = [name for name in installed() if name != "torch"]
    return any(is_prerelease(name) or _has_own_source(name) for name in names)


@cache
def _has_own_source(name: str) -> bool:
    try:
        return metadata.distribution(name).read_text("direct_url.json") is not None
    except metadata.PackageNotFoundError:
        return False


def lack(requirement: str) -> str | None:
    """Say what is missing and how to install it, or return None if the requirement is met."""
    if satisfied(requirement):
        return None
    found = version(Requirement(requirement).name)
    state = f"found {found}" if found else "not installed"
    return f"needs {requirement} ({state}): pip install '{requirement}'"


def require(user: str, *requirements: str) -> None:
    __tracebackhide__ = True
    for requirement in requirements:
        if problem := lack(requirement):
            raise Zero3Error(f"{user} {problem}")
