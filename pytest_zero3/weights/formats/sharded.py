"""A model in several files, with an index that says which key is where."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Damaged, Weights
from pytest_zero3.weights.findings import Finding, Tally, finding
from pytest_zero3.weights.formats.files import damaged, read_json, refuse
from pytest_zero3.weights.formats.safetensors_file import read_safetensors
from pytest_zero3.weights.formats.state_dict import NotWeights, read_torch_file

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


def read_file(path: Path) -> Weights:
    return read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)


def weight_map(index: Path) -> dict[str, str]:
    """Each key's file, relative to the index."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(v, str) for v in listed.values()):
        raise damaged(index, "none", "a weight_map of keys to file names")
    for name in set(listed.values()):
        # By name, not by resolving: in a Hugging Face cache every shard is a link to elsewhere.
        file = PurePosixPath(name)
        if file.is_absolute() or ".." in file.parts or not name.isprintable() or not file.name:
            raise refuse(index, f"it points outside its folder, to {name!r}; correct the index")
    return listed


def shards_of(index: Path) -> set[str]:
    try:
        return set(map(os.path.normpath, set(weight_map(index).values())))
    except (Damaged, Zero3Error):  # Reported when the index is read.
        return set()


def read_sharded(index: Path) -> Weights:
    listed = weight_map(index)
    shards: dict[str, Weights] = {}
    broken: list[Finding] = []
    for name in sorted(set(listed.values())):
        try:
            shards[name] = read_file(index.parent / name)
        except Damaged as damage:
            broken += damage.findings
        except NotWeights:
            broken += damaged(index.parent / name, "something else", "a state dict").findings
    if broken:
        raise Damaged(*broken)

    tally = Tally()
    homes = {key: shard for shard in shards.values() for key in shard}
    for key, name in listed.items():
        if key in shards[name]:
            homes[key] = shards[name]
        else:
            message = "the index lists keys that their shard does not hold"
            tally.add("index-mismatch", key, message, expected=f"it in {name}")
    for name, shard in shards.items():
        for key in shard:
            if listed.get(key) != name:
                message = "shards hold keys that the index does not list for them"
                tally.add("index-mismatch", key, message, found=f"it in {name}")
    noticed = tally.findings() + [each for shard in shards.values() for each in shard.findings]
    if left_out := sorted(_whole_series(list(shards)) - shards.keys()):
        noticed.append(finding("index-mismatch", f"the index never mentions {left_out[0]}"))
    safe = all(shard.format == "safetensors" for shard in shards.values())
    return Weights(
        "sharded-safetensors" if safe else "sharded-torch",
        {key: shard.specs[key] for key, shard in homes.items()},
        lambda key: homes[key].load(key),
        index,
        noticed,
        ties={key: names for shard in shards.values() for key, names in shard.ties.items()},
        pieces=lambda key: (locate := homes[key].pieces) and locate(key),
        torch_files=tuple(path for shard in shards.values() for path in shard.torch_files),
    )


def _whole_series(names: list[str]) -> set[str]:
    """All the files that these shards' names imply."""
    parts = [match for name in names if (match := SHARD.fullmatch(name))]
    # A few published models count from zero, and then the last number may be either.
    from_zero = any(int(match["number"]) == 0 for match in parts)
    return {
        f"{stem}-{number:05}-of-{count}{suffix}"
        for stem, count, suffix in {match.group("stem", "count", "suffix") for match in parts}
        for number in range(1, int(count) + (not from_zero))
    }
