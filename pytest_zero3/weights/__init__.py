"""Read saved weights, judge them, and say why they are broken.

Importing this package, and checking the shapes in a safetensors file, imports no torch.
"""

from pytest_zero3.weights.api import (
    WeightsError,
    assert_full_shapes,
    assert_same_weights,
    check_weights,
    read_weights,
)
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.snapshots import Snapshot, count_parameters, snapshot

__all__ = [
    "Finding",
    "Snapshot",
    "WeightsError",
    "assert_full_shapes",
    "assert_same_weights",
    "check_weights",
    "count_parameters",
    "read_weights",
    "snapshot",
]
