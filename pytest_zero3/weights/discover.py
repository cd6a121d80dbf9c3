"""Finding the sets of weights at or below a path."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Damaged, Weights
from pytest_zero3.weights.findings import Finding, finding
from pytest_zero3.weights.formats.files import peek, read_json, read_text, refuse, unreadable
from pytest_zero3.weights.formats.sharded import SHARD, read_file, read_sharded, weight_map
from pytest_zero3.weights.formats.state_dict import NotWeights
from pytest_zero3.weights.formats.unpickle import is_torch_file
from pytest_zero3.weights.formats.zero_ranks import RANK_FILE, read_zero_ranks
from pytest_zero3.weights.names import natural

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_STANDARD = re.compile(r"(adapter_model|model|pytorch_model|diffusion_pytorch_model)\..+")
# What Trainer and accelerate save beside the weights.
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|rng_state|scaler|sampler|dl_state_dict)(_\d+)?"
    r"\.(bin|pt|pth)"
)


@dataclass(frozen=True)
class Checkpoint:
    """One set of weights on disk, not yet read: a file, an index, or a folder of rank files."""

    path: Path
    reader: Callable[[Path], Weights]

    @property
    def is_raw(self) -> bool:
        return self.reader is read_zero_ranks

    @property
    def folder(self) -> Path:
        return self.path if self.is_raw else self.path.parent

    @property
    def is_standard(self) -> bool:
        """Whether a loader given the folder would read this."""
        return self.is_raw or bool(_STANDARD.fullmatch(self.path.name))

    @property
    def is_adapter(self) -> bool:
        return self.path.name.startswith("adapter_model.")

    @cached_property
    def is_weights(self) -> bool:
        """False for a file that turns out to hold something else, such as an optimizer's state."""
        try:
            return self.is_standard or self.read() is not None
        except NotWeights:
            return False
        except (Damaged, Zero3Error):  # Reported when it is judged.
            return True

    def read(self) -> Weights:
        """The weights, with the config that describes them."""
        try:
            weights = self.reader(self.path)
            if self.is_standard and not self.is_raw:
                self._add_config(weights)
        except OSError as error:
            raise unreadable(error.filename or self.path, error) from None
        return weights

    def _add_config(self, weights: Weights) -> None:
        file = self.folder / ("adapter_config.json" if self.is_adapter else "config.json")
        if not os.path.lexists(file):
            return
        try:
            setattr(weights, "adapter_config" if self.is_adapter else "config", read_json(file))
        except Damaged as damage:
            weights.findings += damage.findings


class NothingSaved(Zero3Error):
    """No weights are at the path. For the command that is misuse; an assertion fails on it."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(*refuse(path, f"{problem}; give a checkpoint's file or folder").args)
        self.finding = finding("nothing-saved", path=path, found=problem)


def discover(path: Path) -> list[Checkpoint]:
    """Every set of weights at or below the path. One file of a set stands for the set."""
    try:
        if not os.path.lexists(path):
            raise NothingSaved(path, "no such path")
        found = list(_walk(path, set())) if path.is_dir() else [_set_of(path)]
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    if not found:
        raise NothingSaved(path, "no weights in it")
    return found


def latest_tag(folder: Path) -> str | None:
    """The tag that DeepSpeed's ``latest`` file names."""
    if not (folder / "latest").is_file():
        return None
    try:
        # As DeepSpeed reads it, for which a byte-order mark is part of the name.
        return read_text(folder / "latest", errors="replace").strip()
    except Damaged:
        return None


def _set_of(file: Path) -> Checkpoint:
    if RANK_FILE.fullmatch(file.name):
        return Checkpoint(file.parent, read_zero_ranks)
    if _INDEX.fullmatch(file.name):
        return Checkpoint(file, read_sharded)
    if file.suffix not in SUFFIXES:
        raise NothingSaved(file, f"not a weights file ({', '.join(SUFFIXES)})")
    if SHARD.fullmatch(file.name):
        for name in sorted(os.listdir(file.parent)):
            if _INDEX.fullmatch(name) and file.name in _shards_of(file.parent / name):
                return Checkpoint(file.parent / name, read_sharded)
        return _without_index(file)
    return Checkpoint(file, read_file)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Checkpoint]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    names = sorted((name for name in os.listdir(folder) if name[0] != "."), key=natural)
    folders = [name for name in names if (folder / name).is_dir()]
    files = sorted(set(names) - set(folders), key=natural)
    found = _in_folder(folder, files)
    # Real folders first, so that a link such as last.ckpt does not take its target's place.
    for name in sorted(folders, key=lambda name: (folder / name).is_symlink()):
        found += _walk(folder / name, seen)
    yield from found
    yield from _promised(folder, files, found)


def may_be_weights(file: Path) -> bool:
    name = file.name
    if not name.endswith(SUFFIXES) or _TRAINING_STATE.fullmatch(name):
        return False
    is_named = _STANDARD.fullmatch(name) or SHARD.fullmatch(name)
    return bool(not name.endswith(".bin") or is_named or _is_torch(file))


def _in_folder(folder: Path, files: list[str]) -> list[Checkpoint]:
    if any(RANK_FILE.fullmatch(name) for name in files):
        found = [Checkpoint(folder, read_zero_ranks)]
        files = [name for name in files if not name.endswith("_states.pt")]
    else:
        found = []
    if any(name.endswith(".distcp") for name in files):
        found.append(Checkpoint(folder, _refuse_distcp))
    indexes = [folder / name for name in files if _INDEX.fullmatch(name)]
    found += [Checkpoint(index, read_sharded) for index in indexes]
    listed = {name for index in indexes for name in _shards_of(index)}
    for name in files:
        if name in listed or not may_be_weights(folder / name):
            continue
        if SHARD.fullmatch(name):
            # Beside their index, unlisted shards are an earlier save's, and no loader reads them.
            orphan = _without_index(folder / name)
            suffix = Path(name).suffix
            if not any(each.path == orphan.path for each in found) and not any(
                f"{suffix}.index" in index.name for index in indexes
            ):
                found.append(orphan)
        else:
            found.append(Checkpoint(folder / name, read_file))
    return found


def _promised(folder: Path, files: list[str], found: list[Checkpoint]) -> Iterator[Checkpoint]:
    """Yield the weights that are missing although the folder's other files refer to them."""
    has_adapter = any(each.is_adapter and each.folder == folder for each in found)
    if not has_adapter and _has_setting(folder / "adapter_config.json", "peft_type"):
        message = "there is an adapter_config.json but no adapter"
        yield _absent(folder / "adapter_model.safetensors", finding("missing-file", message))
    elif "trainer_state.json" in files and folder.name.startswith("checkpoint-") and not found:
        message = "this Trainer checkpoint holds no weights"
        yield _absent(folder / "model.safetensors", finding("missing-file", message))
    elif "config.json" in files and found and _is_unfinished_export(folder, found):
        message = "there is a config.json, but weights only in checkpoint folders below it"
        yield _absent(folder / "model.safetensors", finding("missing-file", message))
    tag = latest_tag(folder)
    if tag and (tag.startswith("global_step") or any(each.is_raw for each in found)):
        held = os.listdir(folder / tag) if os.path.isdir(folder / tag) else []
        if not any(RANK_FILE.fullmatch(name) for name in held):
            message = f"it names the tag {tag[:80]!r}, which holds no rank files"
            if tag.startswith(("\ufeff", "\ufffd")):
                message += "; save it as UTF-8 without a byte-order mark"
            yield _absent(folder / "latest", finding("missing-file", message))


def _is_unfinished_export(folder: Path, found: list[Checkpoint]) -> bool:
    """Whether a final save wrote the model's config.json and then no weights beside it."""
    below = [each.folder.relative_to(folder).parts[:1] for each in found]
    if not all(parts and parts[0].startswith("checkpoint-") for parts in below):
        return False
    is_full_model = not any(each.is_adapter for each in found)
    return is_full_model and _has_setting(folder / "config.json", "architectures")


def _has_setting(file: Path, name: str) -> bool:
    """Whether a JSON file has this key. Other tools write files of the same names."""
    try:
        return name in read_json(file)
    except (Damaged, Zero3Error):
        return False


def _without_index(shard: Path) -> Checkpoint:
    name = SHARD.sub(r"\g<stem>\g<suffix>.index.json", shard.name)
    if os.path.lexists(shard.parent / name):
        return Checkpoint(shard.parent / name, read_sharded)
    return _absent(shard.parent / name, finding("missing-file", "the shards have no index"))


def _absent(path: Path, why: Finding) -> Checkpoint:
    return Checkpoint(path, partial(_fail, replace(why, path=str(path))))


def _fail(why: Finding, _: Path) -> Weights:
    raise Damaged(why)


def _refuse_distcp(folder: Path) -> Weights:
    raise refuse(
        folder,
        "an FSDP checkpoint (torch.distributed.checkpoint), which cannot be judged; merge it with "
        "`accelerate merge-weights` and check the result",
    )


def _shards_of(index: Path) -> set[str]:
    try:
        return {os.path.normpath(name) for name in weight_map(index).values()}
    except (Damaged, Zero3Error):  # Reported when the index is read.
        return set()


def _is_torch(file: Path) -> bool:
    """Whether a ``.bin`` file is torch's. Tokenized data and other runtimes use that suffix too."""
    try:
        return is_torch_file(peek(file)[0])
    except (Damaged, Zero3Error):  # Reported when the file is read.
        return True


def read_one(path: Path, found: list[Checkpoint]) -> Weights:
    """Read the main weights among those found, and raise if they are damaged."""
    chosen = main_weights(path, found)[0]
    try:
        return chosen.read()
    except NotWeights:
        raise NothingSaved(chosen.path, "no state dict in it") from None
    except Damaged as damage:
        first = damage.findings[0]
        raise refuse(first.path, f"{first.message} [{first.code}]; {first.fix}") from None


def main_weights(path: Path, found: list[Checkpoint]) -> list[Checkpoint]:
    """What a loader pointed at the path would take: the topmost weights, else the newest.

    Several are returned only when they are the same weights in different formats.
    """
    found = [each for each in found if len(found) == 1 or each.is_weights] or found
    if len(found) == 1:
        return found
    if here := [each for each in found if each.folder == path and each.path.name != "latest"]:
        standard = [each for each in here if each.is_standard]
        if standard:
            return [each for each in standard if each.is_adapter] or standard
        name = _newest(path, [each.path.name for each in here])
        return [each for each in here if each.path.name == name]
    below: dict[str, list[Checkpoint]] = {}
    for each in found:
        below.setdefault(each.path.relative_to(path).parts[0], []).append(each)
    # zero_to_fp32 takes its output for a folder, even when that is named like a file.
    exports = [name for name in below if _STANDARD.fullmatch(name)]
    preferred = [name for name in (*exports, "latest", latest_tag(path)) if name and name in below]
    name = preferred[0] if preferred else _newest(path, list(below))
    return main_weights(path / name, below[name])


def _newest(folder: Path, names: list[str]) -> str:
    if "last.ckpt" in names:
        return "last.ckpt"
    stems = {re.sub(r"\d+", "", name) for name in names}
    if len(names) > 1 and (len(stems) > 1 or not re.search("checkpoint|step|epoch", names[0])):
        shown = ", ".join(names[:4]) + (", ..." if names[4:] else "")
        raise refuse(folder, f"it holds several sets of weights ({shown}); give the path of one")
    return max(names, key=natural)
