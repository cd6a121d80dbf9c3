"""Finds the weights to rescue at a path, and reads as much of them as survives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plural
from pytest_zero3.weights.api import WeightsError
from pytest_zero3.weights.base import FLOATS, Damaged, Spec, Weights
from pytest_zero3.weights.checkpoint import Checkpoint, NothingSaved
from pytest_zero3.weights.checks.structure import check_shapes
from pytest_zero3.weights.choose import main_weights
from pytest_zero3.weights.discover import discover
from pytest_zero3.weights.findings import Finding, finding, has_error
from pytest_zero3.weights.formats.files import refuse, unreadable
from pytest_zero3.weights.formats.rank_files import latest_tag, load_tag, model_file_name
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.formats.zero_ranks import assemble
from pytest_zero3.weights.names import without_wrappers
from pytest_zero3.weights.recovery import tag_near
from pytest_zero3.weights.rescue.plan import Entries, Entry
from pytest_zero3.weights.streaming import in_files

_FIX = "copy it from the node that wrote it, or rescue an earlier checkpoint"


@dataclass
class Source:
    weights: Weights
    path: Path
    #: The rank files that are missing or damaged. What needs none of them can still be rescued.
    lost: list[Finding] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        """Where its configs would be: beside the tag, or beside the file."""
        return (self.path.resolve() if self.path.name in ("", "..") else self.path).parent

    def entries(self, dtype: str | None) -> Entries:
        """Each tensor under its key without wrappers, in ``dtype`` or else as it was trained."""
        entries: Entries = {}
        for key, name in self.names().items():
            shape, held = self.weights.specs[key]
            live = self.weights.live_dtypes.get(key, held)
            chosen = dtype or live if {held, live} <= FLOATS else held
            if name in entries:
                problem = f"{key[:200]!r} and {entries[name].key[:200]!r} would get the same name"
                raise refuse(self.path, f"{problem}; save the model that you mean by itself")
            entries[name] = Entry(Spec(shape, chosen), self.weights, key)
        return entries

    def names(self) -> dict[str, str]:
        names = {key: without_wrappers(key) for key in self.weights}
        while names and all(name.startswith("module.") for name in names.values()):
            names = {key: name.removeprefix("module.") for key, name in names.items()}
        return names

    def require(self, entries: Iterable[Entry]) -> None:
        """Raise ``WeightsError``, saying what is lost, if any of these needs a file that is."""
        values: Counter[str] = Counter()
        keys: dict[str, list[str]] = {}
        needed = {entry.key: entry for entry in entries if entry.source is self.weights}
        first = str(self.path / model_file_name(0, is_stage3=True))
        unnamed = [k for k in needed if not (needed[k].spec.numel or k in self.weights.vouched)]
        if unnamed and (file := next((each for each in self.lost if each.path == first), None)):
            message = f"{file.message}; it alone says which weights these are tied to"
            raise WeightsError([replace(file, message=message, keys=tuple(unnamed), fix=_FIX)])
        for key in needed:
            for piece in in_files(self.weights, key):
                if piece.values.is_hollow:
                    values[str(piece.path)] += len(piece.values)
                    keys.setdefault(str(piece.path), []).append(key)
        if not values:
            return
        total = sum(entry.spec.numel for entry in needed.values())
        raise WeightsError(
            [
                replace(
                    each,
                    message=f"{each.message}; it alone holds {values[each.path]:,} of the "
                    f"{plural(total, 'value')} needed, a slice of each of these tensors",
                    keys=tuple(dict.fromkeys(keys[each.path])),
                    fix=_FIX,
                )
                for each in self.lost
                if each.path in keys and each.path
            ]
        )


def locate(path: Path) -> Source:
    """Take the rank files at the path, else an export that has its values, else the newest tag."""
    found = discover(path)
    tags = [each for each in found if each.is_raw]
    here = [each for each in tags if path in (each.path, each.path.parent) or path.is_file()]
    if here:
        return _from_tag(main_weights(path, here)[0].path, is_chosen=path != here[0].path.parent)
    exports = [each for each in found if each not in tags and each.path.name != "latest"]
    at_top = [each for each in exports if each.folder == path or path.is_file()]
    faults: list[Finding] = []
    if at_top or (exports and not tags):
        try:
            return _from_export(main_weights(path, at_top or exports)[0])
        except Damaged as damage:
            faults = damage.findings
    if tags:
        return _from_tag(main_weights(path, tags)[0].path, is_chosen=False)
    if tag := tag_near(path if path.is_dir() else path.parent):
        return _from_tag(tag, is_chosen=False)
    if not faults:
        raise NothingSaved(path, "no rank files in it")
    fix = "no rank files are beside it; give the path of a checkpoint that has them"
    raise WeightsError([replace(each, fix=fix) for each in faults])


def _from_tag(folder: Path, *, is_chosen: bool) -> Source:
    named = latest_tag(folder.parent)
    if named and named != folder.name and not is_chosen:
        problem = f"it names {named[:80]!r}, which holds no rank files"
        raise refuse(folder.parent / "latest", f"{problem}; to take {folder.name}, give its path")
    lost: list[Finding] = []
    try:
        weights = assemble(load_tag(folder, lost))
    except Damaged as damage:
        raise WeightsError(damage.findings) from None
    except OSError as error:
        raise unreadable(error.filename or folder, error) from None
    return Source(weights, folder, lost)


def _from_export(found: Checkpoint) -> Source:
    try:
        weights = found.reader(found.path)
    except NotWeights:
        raise NothingSaved(found.path, "no state dict in it") from None
    except OSError as error:
        raise unreadable(error.filename or found.path, error) from None
    faults = weights.findings + (
        check_shapes(weights, set()) if weights else [finding("no-tensors")]
    )
    if has_error(faults):
        raise Damaged(*(replace(each, path=each.path or str(found.path)) for each in faults))
    return Source(weights, found.path)


def under(entries: Entries, prefix: str) -> tuple[Entries, Entries]:
    """The entries whose keys start with the prefix, without it, and the others."""
    inside = {key.removeprefix(prefix): e for key, e in entries.items() if key.startswith(prefix)}
    if not inside:
        starts = sorted({key.partition(".")[0] for key in entries})[:8]
        raise Zero3Error(f"no key starts with {prefix!r}; they start with {', '.join(starts)}")
    return inside, {key: each for key, each in entries.items() if not key.startswith(prefix)}
