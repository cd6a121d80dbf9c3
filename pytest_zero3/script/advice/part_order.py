"""Explains ranks that wait for each other although all are loading one pipeline of diffusers."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_zero3.script.advice.one_rank import Stack


def cause_of(waiting: Sequence[Stack], size: int) -> str | None:
    """``waiting`` has the stack of each rank that was left in a collective, of ``size`` in all."""
    if sum(any(frame[2] == "load_sub_model" for frame in stack) for stack in waiting) < size:
        return None
    return (
        "cause: diffusers loads a pipeline's parts in the order of a set, which by chance differs "
        "between processes, and under zero.Init loading a text encoder is a collective\n"
        "fix:   start every rank with PYTHONHASHSEED=0, or load the text encoders yourself and "
        "pass them to from_pretrained"
    )
