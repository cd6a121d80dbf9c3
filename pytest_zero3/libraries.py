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
    found = version(wanted.name)
    # By PEP 440, 5.0.0rc1 is neither <5 nor >=5. Here it is below, as it came before.
    return found is not None and all(
        Version(found) < Version(each.version)
        if each.operator == "<"
        else each.contains(found, prereleases=True)
        for each in wanted.specifier
    )


def is_prerelease(requirement: str) -> bool:
    """Whether the package that it names is installed from a commit or a release candidate."""
    found = version(Requirement(requirement).name)
    return found is not None and Version(found).is_prerelease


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
