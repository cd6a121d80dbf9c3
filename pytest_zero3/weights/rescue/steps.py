"""One rescue from start to end: find, plan, check, write, and read back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import Any

from pytest_zero3.output.text import plural
from pytest_zero3.weights.api import WeightsError
from pytest_zero3.weights.checker import Checker
from pytest_zero3.weights.checks.configs import ConfigCheck
from pytest_zero3.weights.findings import has_error
from pytest_zero3.weights.formats.files import refuse
from pytest_zero3.weights.loading.isolation import Absurd
from pytest_zero3.weights.rescue.adapters import is_peft_run, plan_adapters
from pytest_zero3.weights.rescue.beside import gather
from pytest_zero3.weights.rescue.checksums import failed_checksums
from pytest_zero3.weights.rescue.draft import draft, require_free
from pytest_zero3.weights.rescue.models import plan_model, plan_plain
from pytest_zero3.weights.rescue.plan import Export, FolderPlan
from pytest_zero3.weights.rescue.source import Source, locate, under
from pytest_zero3.weights.rescue.writing import Writer, size_of

#: A generous guess at one tensor's line in a header and an index.
_HEADER_BYTES = 400


@dataclass(frozen=True)
class Request:
    path: Path
    output: Path
    #: Each is ``[NAME=]PATH``.
    configs: Sequence[str] = ()
    dtype: str | None = None
    #: Take only the keys that start with this, and remove it.
    prefix: str = ""
    #: Write a state dict under the training names, whatever configs there are.
    plain: bool = False
    #: Leave transformers and peft unasked.
    quick: bool = False
    base: Mapping[str, Any] | None = None
    shard_size: int = 5 * 10**9


@dataclass
class Rescued:
    source: Path
    plan: FolderPlan
    #: What the user should know before relying on it.
    notes: list[str] = field(default_factory=list)
    #: The configs that were used.
    configs: list[Path] = field(default_factory=list)
    #: What the keys were held to.
    checked_against: list[str] = field(default_factory=list)


def rescue(request: Request, progress: Callable[[str, int, int], None]) -> Rescued:
    """Raises ``WeightsError`` where weights are lost, and ``Zero3Error`` where it needs the user.

    ``progress`` is told the stage of the work, the bytes done in it, and their total.
    """
    require_free(request.output, *([request.path] if request.path.is_dir() else []))
    source = locate(request.path)
    require_free(request.output, source.path)
    try:
        rescued = _plan(request, source)
    except Absurd as error:
        raise refuse(source.path, str(error)) from None
    exports = rescued.plan.exports
    source.require(entry for export in exports for entry in export.entries.values())
    for export in exports:
        _check(export, request, rescued)
    _write(request, source, rescued, progress)
    return rescued


def _plan(request: Request, source: Source) -> Rescued:
    notes = [f"{each.path}: {each.message}; {_without(source)}" for each in source.lost]
    notes += [
        f"{each.message}; {each.cause}"
        for each in source.weights.findings
        if each.code == "copies-disagree"
    ]
    entries = source.entries(request.dtype)
    if request.prefix:
        entries = under(entries, request.prefix.rstrip(".") + ".")[0]
    if request.plain:
        return Rescued(source.path, plan_plain(entries), notes)
    beside = gather(source.folder, request.configs)
    if is_peft_run(entries, beside, source):
        base = request.base or (beside.model.values if beside.model else None)
        plan = plan_adapters(entries, beside, source, base, notes)
        used = [
            c.path
            for c in beside.adapters.values()
            if any(e.config is c.values for e in plan.exports)
        ]
        return Rescued(source.path, plan, notes, used)
    if beside.model:
        source.require(entries.values())
        plan = plan_model(entries, beside, request.quick, notes)
        return Rescued(source.path, plan, notes, [beside.model.path])
    notes.append("no config.json is beside it; for from_pretrained, give the model's with --config")
    return Rescued(source.path, plan_plain(entries), notes)


def _without(source: Source) -> str:
    if source.weights.trained and not any("_optim_" in f.name for f in source.weights.torch_files):
        return "the weights are the model file's, in the precision that they were trained in"
    return "no weight that is needed was in it alone"


def _check(export: Export, request: Request, rescued: Rescued) -> None:
    """Judge the plan as ``zero3 check`` would judge the folder, before anything is written."""
    weights = export.as_weights(request.output)
    if export.config is None:  # What was empty in the model is not a loss.
        vouched = (key for key, each in export.entries.items() if each.key in each.source.vouched)
        weights = replace(weights, vouched=frozenset(vouched))
    checker = Checker(against_config=ConfigCheck(request.quick, request.base))
    try:
        (result,) = checker.results(weights)
    except Absurd as error:
        raise refuse(rescued.source, str(error)) from None
    if has_error(result.findings):
        cause = "the config is another run's, or frozen parameters were left out of the save"
        fix = "give the run's own config with --config; --plain writes the tensors that there are"
        advice = {"cause": cause, "fix": fix} if export.config else {}
        raise WeightsError(
            [replace(each, path=str(rescued.source), **advice) for each in result.findings]  # type: ignore[arg-type]
        )
    against, unchecked = result.coverage
    rescued.checked_against += [against] if against else []
    if unchecked and export.config:
        rescued.notes.append(f"the keys were not all checked: {unchecked}")


def _write(
    request: Request, source: Source, rescued: Rescued, progress: Callable[[str, int, int], None]
) -> None:
    plan = rescued.plan
    entries = [entry for export in plan.exports for entry in export.entries.values()]
    total = sum(size_of(export.entries) for export in plan.exports)
    needed = total + sum(map(len, plan.files.values())) + _HEADER_BYTES * len(entries)
    # Tensors that are converted on the way have no entry of their own to name their files.
    is_direct = all(entry.source.path for entry in entries)
    copied = entries if is_direct else list(source.entries(None).values())

    stop = Event()
    with draft(request.output, needed) as folder, ThreadPoolExecutor(1) as pool:
        checksums = pool.submit(failed_checksums, copied, stop)
        writer = Writer(
            folder, request.shard_size, lambda stage, done: progress(stage, done, total)
        )
        try:
            files = [writer.write(each) for each in plan.exports]
            for name, content in plan.files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
            for export, file in zip(plan.exports, files, strict=True):
                writer.read_back(export, file)
            if damage := checksums.result():
                raise WeightsError(damage)
        finally:
            stop.set()
    if odd := writer.non_finite:
        rescued.notes.append(
            f"{plural(len(odd), 'tensor')} held NaN or infinity when saved, as {odd[0]} did; "
            "if training diverged, rescue an earlier checkpoint"
        )
