"""Layers as plain data, which Hypothesis can draw without importing torch."""

from __future__ import annotations

from typing import NamedTuple


class Layer(NamedTuple):
    """One leaf of a tree of modules."""

    #: ``linear``, ``norm``, ``scalar`` (a 0-d parameter), ``twice`` (one module used twice), or the
    #: dtype of a persistent buffer.
    kind: str
    #: The output width of a linear layer.
    width: int = 1
    bias: bool = False
    frozen: bool = False


Tree = Layer | tuple["Tree", ...]
