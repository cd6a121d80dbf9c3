"""Keeps a tiny run from putting a twin where real weights are, or from removing them."""

from __future__ import annotations

from pathlib import Path

from pytest_zero3.adapt.plan import Plan
from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.discover import SUFFIXES

#: Files that real weights are no use without, and where those weights are from there.
COMPANIONS = {
    "config.json": "*",
    "adapter_config.json": "*",
    "tokenizer.json": "*",
    "tokenizer_config.json": "*",
    "latest": "*/*_states.pt",
}


def protect(plan: Plan, path: str | None) -> None:
    """Raise unless the file or folder may be replaced."""
    if not (plan.tiny and path):
        return
    place = Path(path)
    if place.is_dir() and not place.is_symlink():
        files = list(place.rglob("*"))
    elif place.name in COMPANIONS:
        files = list(place.parent.glob(COMPANIONS[place.name]))
    else:
        files = [place]
    for file in files:
        if file.suffix in SUFFIXES and file.is_file() and not plan.is_own(file):
            raise Zero3Error(
                f"{file} was there before, and this tiny run would replace, remove or spoil it; "
                "have the script write to another folder, such as {tmp}"
            )
