"""The result for every set of weights that a script wrote, in the light of all the others."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from pytest_zero3.guard.callback import TRIAL
from pytest_zero3.script.advice import saves
from pytest_zero3.script.advice.cause import OR_A_LIBRARY
from pytest_zero3.script.advice.situation import Line, Situation
from pytest_zero3.script.judging import Judged, judge
from pytest_zero3.script.left_out import left_out
from pytest_zero3.script.moments import read_moment
from pytest_zero3.script.written import Writes, Written
from pytest_zero3.weights.checker import CheckResult
from pytest_zero3.weights.findings import Finding, finding, has_error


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
    judged, blank = [], []
    for each in sets:
        moments = [each.write.moment] if each.write else []
        if each.write and each.write.source == "ranks":
            moments = raw[::-1]
        elif each.write and each.write.may_be_converted:
            is_own = saves.GATHERING.isdisjoint(each.write.callers)
            moments += [other.write.moment for other in sets if other.write and is_own]
        models = [model for file in dict.fromkeys(moments) if file for model in read(file)]
        if each.write and each.write.excludes_frozen:
            models = [replace(model, excluded=model.frozen) for model in models]
        if result := judge(each, models, is_one_of_each=_is_one_of_each(each, sets)):
            judged.append(result)
        else:
            blank.append(each)
    judged += [_without_weights(each) for each in blank if _has_rival(each, judged)]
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


def _has_rival(blank: Written, judged: Sequence[Judged]) -> bool:
    """Whether the same line had another rank write weights to the same file."""
    own, others = blank.write, (e.written.write for e in judged if e.written.path == blank.path)
    return any(own and w and w.line == own.line and w.rank != own.rank for w in others)


def _without_weights(written: Written) -> Judged:
    lost = finding(
        "no-tensors",
        "one rank wrote weights to this file, and another wrote none",
        path=written.path,
        cause="a gathered state dict is None on every rank but 0",
    )
    return Judged(written, CheckResult(written.path, [lost], tensors=0), "")


def _without_drafts(judged: Sequence[Judged]) -> list[Judged]:
    """Scripts call a saver for its config, and then gather the weights themselves."""
    left = dict(enumerate(judged))
    drafts = [(place, each) for place, each in left.items() if each.written.kept]
    for (place, draft), (other, final) in itertools.product(drafts, enumerate(judged)):
        if place in left and _makes_good(final, draft):
            del left[place]
            remark = f"it took the place of a broken {draft.written.path.name} of the same step"
            left[other] = final._replace(basis=f"{final.basis}, and {remark}")
    return list(left.values())


def _makes_good(final: Judged, draft: Judged) -> bool:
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


def _warn_of_left_out(judged: Sequence[Judged]) -> None:
    """Rank files hold all that was trained, but they are not what gets loaded for use."""
    files = [each.weights for each in judged if each.weights and not each.written.found.is_raw]
    for each in judged:
        if each.weights and each.truth and not has_error(each.result.findings):
            each.result.findings += left_out(each.written.path, each.weights, each.truth, files)


def _note_orphaned_configs(judged: Sequence[Judged]) -> None:
    """Find the folders that look like a saved model, and whose weights the script removed."""
    by_folder: dict[Path, list[Judged]] = {}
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


def _conclude(judged: Judged, situation: Situation, rank_0_is_whole: bool) -> SavedWeights:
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
