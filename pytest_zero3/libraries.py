"""Which libraries are installed, found without importing them."""

from __future__ import annotations

from functools import cache
from importlib import metadata

from packaging.requirements import Requirement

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
    return found is not None and wanted.specifier.contains(found, prereleases=True)


def lack(requirement: str) -> str | None:
    """What is wrong and the command that mends it, or None where the requirement is met."""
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
