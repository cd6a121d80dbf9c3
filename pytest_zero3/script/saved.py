"""Holds every set of weights that a script wrote to the live weights of that moment."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pytest_zero3.errors import Zero3Error
from pytest_zero3.guard.callback import TRIAL
from pytest_zero3.output.text import plural
from pytest_zero3.script import purposes
from pytest_zero3.script.advice import saves
from pytest_zero3.script.advice.cause import OR_A_LIBRARY
from pytest_zero3.script.advice.situation import Line, Situation
from pytest_zero3.script.left_out import left_out
from pytest_zero3.script.matching import Truth, truths
from pytest_zero3.script.moments import LiveModel, read_moment
from pytest_zero3.script.purposes import OF_VALUES
from pytest_zero3.script.written import Writes, Written
from pytest_zero3.weights.base import Damaged, Weights
from pytest_zero3.weights.checker import Checker, CheckResult
from pytest_zero3.weights.checks.configs import ConfigCheck
from pytest_zero3.weights.checks.structure import check_names
from pytest_zero3.weights.checks.values import Tolerance
from pytest_zero3.weights.discover import SUFFIXES
from pytest_zero3.weights.findings import Finding, finding, has_error
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.references import Reference


@dataclass(frozen=True)
class SavedWeights:
    """One set of weights that a script wrote: a file, an index, or a folder of rank files."""

    path: Path
    #: The line of the script that wrote it, as ``train.py:12: trainer.train()``, if that is known.
    line: str | None
    tensors: int | None
    findings: tuple[Finding, ...]
    #: Why it could not be judged, or None.
    problem: str | None = None
    #: Sentences on what it was held to, and on what became of it.
    remarks: tuple[str, ...] = ()
    #: The functions that were running when it was written, and the program that converted it.
    _savers: tuple[str, ...] = field(default=(), repr=False)
    #: Whether it would be whole with no gathering, and its saver is not one that gathers.
    _is_all_persistent: bool = field(default=False, repr=False)


class _Judged(NamedTuple):
    written: Written
    result: CheckResult
    #: A sentence on what the result rests on.
    basis: str
    #: What was read, and what it was held to, where there is such a thing.
    weights: Weights | None = None
    truth: Truth | None = None


def describe_line(line: Line | None) -> str | None:
    if not line:
        return None
    filename, number = line
    name = filename.rpartition("-packages/")[2].removeprefix(os.getcwd() + os.sep)
    linecache.checkcache(filename)
    return f"{name}:{number}: {linecache.getline(filename, number).strip()}"


def check_saved(writes: Writes, situation: Situation) -> list[SavedWeights]:
    sets, read = list(writes.sets()), lru_cache(maxsize=4)(read_moment)
    raw = [each.write.moment for each in sets if each.found.is_raw and each.write]
    judged = []
    for each in sets:
        moments = [each.write.moment] if each.write else []
        if each.write and each.write.source == "ranks":
            moments = raw[::-1]
        elif each.write and each.write.may_be_converted and not each.found.is_raw:
            moments += raw[::-1]
        models = [model for file in moments if file for model in read(file)]
        if each.write and each.write.excludes_frozen:
            models = [replace(model, excluded=model.frozen) for model in models]
        if result := _check(each, models, is_one_of_each=_is_one_of_each(each, sets)):
            judged.append(result)
    judged = _without_drafts(judged)
    _warn_of_left_out(judged)
    _note_orphaned_configs(judged)
    whole = {
        w.path for w, r, *_ in judged if w.write and not (w.write.rank or has_error(r.findings))
    }
    found = [
        _conclude(each, situation, each.written.path in whole)
        for each in judged
        if each.result.findings or each.result.error or not _is_written_again(each.written, sets)
    ]
    return found + _declined(writes, sets, situation)


def _is_one_of_each(written: Written, sets: Sequence[Written]) -> bool:
    """Whether the same line had another rank write another file."""
    own = written.write
    others = (each.write for each in sets if each.path != written.path)
    return any(own and w and w.line == own.line and w.rank != own.rank for w in others)


def _without_drafts(judged: Sequence[_Judged]) -> list[_Judged]:
    """Scripts call a saver for its config, and then gather the weights themselves."""
    left = dict(enumerate(judged))
    drafts = [(place, each) for place, each in left.items() if each.written.kept]
    for (place, draft), (other, final) in itertools.product(drafts, enumerate(judged)):
        if place in left and _makes_good(final, draft):
            del left[place]
            remark = f"it took the place of a broken {draft.written.path.name} of the same step"
            left[other] = final._replace(basis=f"{final.basis}, and {remark}")
    return list(left.values())


def _makes_good(final: _Judged, draft: _Judged) -> bool:
    new, old = final.written, draft.written
    if not (old.kept and old.write and new.write and final.truth) or old.was_raced:
        return False
    if old.kept.fate == "replaced":
        is_in_place = new.path == old.path
    else:
        is_in_place = new.found.is_standard and new.path.parent == old.path.parent
    is_same = (new.write.rank, new.write.steps) == (old.write.rank, old.write.steps)
    is_better = has_error(draft.result.findings) and not has_error(final.result.findings)
    return is_in_place and is_same and is_better


def _warn_of_left_out(judged: Sequence[_Judged]) -> None:
    """Rank files hold all that was trained, but they are not what gets loaded for use."""
    files = [each.weights for each in judged if each.weights and not each.written.found.is_raw]
    for each in judged:
        if each.weights and each.truth and not has_error(each.result.findings):
            each.result.findings += left_out(each.written.path, each.weights, each.truth, files)


def _note_orphaned_configs(judged: Sequence[_Judged]) -> None:
    """Find the folders that look like a saved model, and whose weights the script removed."""
    by_folder: dict[Path, list[_Judged]] = {}
    for each in judged:
        by_folder.setdefault(each.written.path.parent, []).append(each)
    for folder, sets in by_folder.items():
        left = [each for each in sets if not each.written.kept]
        gone = [e for e in sets if e.written.kept and e.written.found.is_standard and e.weights]
        if not gone or any(e.written.found.is_standard or e.written.found.is_raw for e in left):
            continue
        written, result, *_ = gone[-1]
        is_renamed = any((each.result.tensors or 0) >= (result.tensors or 0) for each in left)
        config = "adapter_config.json" if written.found.is_adapter else "config.json"
        if (folder / config).exists() and not (is_renamed or written.path.exists()):
            lost = finding(
                "missing-file",
                f"the weights were saved and then removed, and their {config} is left",
                path=written.path,
                cause="code that runs after the save deletes this file, as where it means to "
                "delete an older one of the same name",
                fix=f"delete the old file before the new one is written; {OR_A_LIBRARY}",
            )
            result.findings.append(lost)


def _is_written_again(written: Written, sets: Sequence[Written]) -> bool:
    """Whether the same line replaced it, so that if it is whole it needs no entry of its own."""
    last = [each for each in sets if each.path == written.path][-1]
    lines = [each.write and each.write.line for each in (written, last)]
    return last is not written and lines[0] == lines[1] and not written.was_raced


def _conclude(judged: _Judged, situation: Situation, rank_0_is_whole: bool) -> SavedWeights:
    written, result, basis, weights, truth = judged
    write, kept, remarks = written.write, written.kept, [basis]
    findings = [
        saves.fitted(each, write, situation, rank_0_is_whole=rank_0_is_whole)
        for each in result.findings
        # The guard's trial save comes before the first step.
        if not (each.code == "inert-adapter" and TRIAL in written.path.parts)
    ]
    if write and write.origin and has_error(findings):
        remarks.append(f"a library saved it, at {describe_line(write.origin)}")
    if kept and write:
        copies, folder = str(kept.copies), str(next(iter(kept.writes)).parent)
        findings = [replace(f, path=f.path and f.path.replace(copies, folder)) for f in findings]
        findings = [replace(each, rescue=None) for each in findings]  # The copy will be gone.
        if written.was_raced:
            cure = ", so write it on rank 0 only" if rank_0_is_whole else ""
            remarks.append(
                f"this is what rank {write.rank} wrote, and rank {kept.rank} wrote the same file; "
                f"in a real run the two race{cure}"
            )
        else:
            remarks.append(f"judged before the script {kept.fate} it")
    savers = (
        [*write.callers, *(["zero_to_fp32"] if write.source == "ranks" else [])] if write else []
    )
    is_plain = write and write.source == "live" and not saves.GATHERING.intersection(savers)
    return SavedWeights(
        written.path,
        describe_line(write.line if write else None),
        result.tensors,
        tuple(findings),
        str(result.error) if result.error else None,
        tuple(filter(None, remarks)),
        tuple(savers),
        bool(is_plain and weights and truth and truth.is_all_persistent(weights)),
    )


def _check(written: Written, models: list[LiveModel], *, is_one_of_each: bool) -> _Judged | None:
    """None for a file that holds no weights."""
    found, saved = written.found, None
    is_export = bool(written.write and written.write.source == "ranks")
    try:
        saved = found.read()
        how = {"is_one_of_each": is_one_of_each, "is_export": is_export}
        candidates = truths(found, saved, models, **how) if saved else []
    except (Damaged, NotWeights, Zero3Error):  # The checker reports it.
        candidates = []
    results = []
    for truth in candidates:
        assert saved
        results.append(_Judged(written, *_against(written, saved, truth), saved, truth))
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
    basis = "values were not compared, as no live model is known to be its source"
    is_whole = not (result.error or has_error(result.findings))
    return _Judged(written, result, basis if is_whole else "", saved)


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


def _declined(writes: Writes, sets: Sequence[Written], situation: Situation) -> list[SavedWeights]:
    """The exports that were asked for and never written, where no rank files took their place."""
    folders = {each.path.parent for each in sets if each.found.is_raw}
    return [
        SavedWeights(path, describe_line(write.line), None, (_unwritten(path, situation),))
        for path, write in writes.log.declined.items()
        if path.parent not in folders and "save_16bit_model" in write.callers and not path.exists()
    ]


def _unwritten(path: Path, situation: Situation) -> Finding:
    return finding(
        "nothing-saved",
        "save_16bit_model returned False, and wrote nothing",
        path=path,
        cause="at stage 3 it saves only if the config allows it to gather",
        fix=situation.set_flag,
    )
