"""Whether a file with a model's keys was meant to hold that model's current weights."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_zero3.script.advice.situation import source_before
from pytest_zero3.script.written import Written
from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.findings import Finding, has_error

OF_VALUES = ("stale-values", "wrong-values")


def _words(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({choices})(?![a-z])", re.IGNORECASE)


_NOT_CURRENT = _words("ema|swa|avg|averaged?|best|init|initial|before|orig|original|old")
_DERIVED = _words(
    "grads?(?![-_]?(acc|ch|ck|cl|norm))|gradients?(?![-_]?(acc|ch|ck|cl))|fisher|hessians?"
    "|deltas?|diffs?|masks?|importances?|exp_avg|momentum|task_vectors?"
)
_PARAMETER = re.compile(r"weight|bias|lora_|embed|prompt")
_FIRST_ARGUMENT = re.compile(r"\bsave(?:_file)?\(\s*([\w.]+)\s*,")


def _own_name(written: Written) -> str:
    """The part of the path that the script chose."""
    return written.path.parent.name if written.found.is_standard else written.path.name


def is_not_current(written: Written) -> bool:
    """Whether its name says that it holds other values than the model has as it is written."""
    return bool(_NOT_CURRENT.search(_own_name(written)))


def is_no_weights(written: Written, saved: Weights, findings: Sequence[Finding]) -> bool:
    """Whether it has something else for each parameter, such as its gradient, norm or mask.

    ``findings`` are how it differs from the live weights. A placeholder is a fault in any file.
    """
    if written.found.is_standard or written.found.is_raw:
        return False
    codes, specs = {each.code for each in findings if has_error([each])}, saved.specs.values()
    if all(each.shape == () for each in specs):
        return True
    if not any("float" in each.dtype for each in specs):
        return codes <= {"wrong-dtype", "key-prefix"}
    line = source_before(written.write.line if written.write else None, 1)
    names = [written.path.name, *_FIRST_ARGUMENT.findall(line), next(iter(saved)).partition(".")[0]]
    return codes <= {*OF_VALUES, "key-prefix"} and any(map(_DERIVED.search, names))


def is_of_no_model(written: Written, saved: Weights, findings: Sequence[Finding]) -> bool:
    """Whether a file that fits no live model holds counters, or results that may be infinite."""
    codes = {each.code for each in findings if has_error([each])}
    if written.found.is_standard or written.found.is_raw or any(map(_PARAMETER.search, saved)):
        return False
    has_floats = any("float" in each.dtype and each.shape for each in saved.specs.values())
    return codes == {"non-finite"} or not (codes or has_floats)
