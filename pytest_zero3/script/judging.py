"""Judges one set of weights, against the first live model that it equals."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plural
from pytest_zero3.script import purposes
from pytest_zero3.script.advice import saves
from pytest_zero3.script.matching import Truth, truths
from pytest_zero3.script.moments import LiveModel
from pytest_zero3.script.purposes import OF_VALUES
from pytest_zero3.script.written import Written
from pytest_zero3.weights.base import Damaged, Weights
from pytest_zero3.weights.checker import Checker, CheckResult
from pytest_zero3.weights.checks.configs import ConfigCheck
from pytest_zero3.weights.checks.structure import check_names
from pytest_zero3.weights.checks.values import Tolerance
from pytest_zero3.weights.discover import SUFFIXES
from pytest_zero3.weights.findings import has_error
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.references import Reference


class Judged(NamedTuple):
    written: Written
    result: CheckResult
    #: A sentence on what the result rests on.
    basis: str
    #: What was read, and what it was held to, where there is such a thing.
    weights: Weights | None = None
    truth: Truth | None = None


def judge(written: Written, models: list[LiveModel], *, is_one_of_each: bool) -> Judged | None:
    """None for a file that holds no weights."""
    found, saved = written.found, None
    is_export = bool(written.write and written.write.source == "ranks")
    try:
        saved = found.read()
        how = {"is_one_of_each": is_one_of_each, "is_export": is_export}
        candidates = truths(found, saved, models, **how) if saved else []
    except (Damaged, NotWeights, Zero3Error):  # The checker reports it.
        candidates = []
    results: list[Judged] = []
    for truth in candidates:
        assert saved
        if truth.model.role != "saver" and results and all(map(_lacks_savers_keys, results)):
            break
        results.append(Judged(written, *_against(written, saved, truth), saved, truth))
        if not has_error(results[-1].result.findings):
            return results[-1]
    if results:
        assert saved
        is_other = purposes.is_no_weights(written, saved, results[0].result.findings)
        return None if is_other else results[0]
    # An adapter's base may have been a twin, so its name tells nothing.
    checker = Checker(scan=True, against_config=ConfigCheck(quick=found.is_adapter))
    result = checker.result(found, compare=True, needed=found.is_standard)
    is_guess = found.path.is_file() and found.path.suffix not in (*SUFFIXES, ".json")
    if not result or (result.error and is_guess):
        return None
    if saved and purposes.is_of_no_model(written, saved, result.findings):
        return None
    basis = "values were not compared, as no live model is known to be its source"
    is_whole = not (result.error or has_error(result.findings))
    return Judged(written, result, basis if is_whole else "", saved)


def _lacks_savers_keys(judged: Judged) -> bool:
    """``save_pretrained`` may be given another model's values, but its config needs its keys."""
    written, result, _, _, truth = judged
    is_pretrained = written.write and "save_pretrained" in written.write.callers
    codes = {each.code for each in result.findings if has_error([each])}
    is_savers = is_pretrained and truth and truth.model.role == "saver" and not truth.adapter
    return bool(is_savers and codes & {"missing-keys", "key-prefix"})


def _against(written: Written, saved: Weights, truth: Truth) -> tuple[CheckResult, str]:
    found, has_values = written.found, truth.has_values_for(saved)
    reference = Reference(truth.weights, {"own": truth.weights} if found.is_adapter else {})
    tolerance = Tolerance() if has_values else None
    # The live model knows more than a config.
    checker = Checker(reference, tolerance, scan=True, against_config=ConfigCheck(quick=True))
    result = checker.result(found, "own" if found.is_adapter else None, compare=True, needed=True)
    assert result
    codes = {each.code for each in result.findings}
    if found.is_standard and "missing-keys" not in codes:
        result.findings += [
            replace(each, path=str(found.path))
            for each in check_names(saved)
            if each.code not in codes
        ]
    lenient = set(OF_VALUES if purposes.is_not_current(written) else ())
    # A state-dict hook or the script may add keys, and loading passes over them.
    if truth.model.has_extras or found.is_raw or not found.is_standard:
        result.findings = [each for each in result.findings if each.code != "unexpected-keys"]
    result.findings = [
        replace(each, severity="warning") if each.code in {*lenient, "unexpected-keys"} else each
        for each in result.findings
    ]
    if has_error(result.findings):
        result.findings = [saves.of_split(each, truth.model) for each in result.findings]
        return result, ""
    if not has_values:
        return (
            result,
            f"it has the live keys and shapes; values were not compared, as {truth.model.gap}",
        )
    if any(each.code in OF_VALUES for each in result.findings):
        return result, "its values are not the live ones, but its name says that they need not be"
    if count := len(truth.adapted.intersection(saved)):
        adapted = f"{plural(count, 'tensor')} that an adapter may have been merged into"
        return result, f"it equals the live weights, but for the values of {adapted}"
    unmoved = ", which training had not changed, so a stale copy would pass too"
    which = "its rank's part of the" if truth.model.view == "own" else "the"
    return result, f"it equals {which} live weights{unmoved if truth.model.is_unmoved else ''}"
