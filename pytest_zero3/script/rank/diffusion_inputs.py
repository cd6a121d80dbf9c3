"""Gives a script that trains diffusers' models small images to train on, and few steps."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

from pytest_zero3.script.data_forms import cell
from pytest_zero3.script.plan import MADE_UP, Plan
from pytest_zero3.script.rank import images
from pytest_zero3.script.rank.journal import change, lower, mark, note, script_source
from pytest_zero3.tiny.denoisers import SIDE

#: In a folder, as DreamBooth has a handful, and in a data set.
_FILES, _ROWS = 8, 256
_MOST = {
    **dict.fromkeys(("resolution", "height", "width"), SIDE),
    **{"num_class_images": 2, "num_validation_images": 1, "lr_warmup_steps": 1},
}
_FOLDER = re.compile(r"\w*(data|images?)_(dir|root|folder)")
_SAMPLE = re.compile(r"val(idation)?_images?(_url)?(_or_path)?")

#: The columns that the script's options name, each with whether it holds images.
_columns = {"image": True, "text": False}


def is_in_use() -> bool:
    """Not merely imported, as trl does wherever it is installed."""
    return bool(re.search(r"(?m)^\s*(from|import) [\w, ]*\bdiffusers\b", script_source()))


def fit_options(plan: Plan, options: dict[str, Any], empty: dict[str, str]) -> None:
    """``empty`` has the posted path of each folder that holds the place of missing data."""
    for name, most in _MOST.items():
        lower(options, name, most)
    if plan.steps and "max_train_steps" in options:
        _limit_steps(plan, options)
    for name, value in list(options.items()):
        if name.endswith("_column") and isinstance(value, str):
            _columns[value] = "image" in name
        elif _FOLDER.fullmatch(name) and str(value) in empty:
            _fill(Path(value), 0 if "class" in name else _FILES, empty[str(value)])
        elif _SAMPLE.fullmatch(name) and value:
            many = value if isinstance(value, list) else [value]
            found = [each if os.path.exists(each) else _sample(plan, each) for each in many]
            options[name] = found if isinstance(value, list) else found[0]


def _limit_steps(plan: Plan, options: dict[str, Any]) -> None:
    """Such scripts read the step that they resume at from the checkpoint's name."""
    change(options, "max_train_steps", min(options["max_train_steps"] or plan.steps, plan.steps))
    if asked := options.get("resume_from_checkpoint"):
        own = sorted(Path(options.get("output_dir") or "").glob("checkpoint-*"))
        if not any(each.name == os.path.basename(asked) or asked == "latest" for each in own):
            change(options, "resume_from_checkpoint", "checkpoint-1")


def _fill(folder: Path, count: int, posted: str) -> None:
    """The script makes the images of a class by itself."""
    for file in folder.iterdir():
        file.unlink()
    for number in range(count):
        (folder / f"{number}.png").write_bytes(images.png(number, SIDE))
    note(f"a folder of {count} made-up images stands in for {posted}")


def _sample(plan: Plan, posted: str) -> str:
    file = Path(plan.scratch, f"sample-{os.environ['RANK']}.png")
    file.write_bytes(images.png(0, SIDE))
    note(f"a made-up image stands in for {posted}")
    return str(file)


def table(name: str) -> Any:
    """Images with captions, as a ``Dataset``."""
    datasets = sys.modules["datasets"]
    note(f"{_ROWS} made-up images with captions stand in for the data {name}")
    mark(MADE_UP)
    pictures = [{"bytes": images.png(n % _FILES, SIDE), "path": None} for n in range(_ROWS)]
    captions = [cell("text", number) for number in range(_ROWS)]
    values = {column: pictures if is_image else captions for column, is_image in _columns.items()}
    kinds = {k: datasets.Image() if v else datasets.Value("string") for k, v in _columns.items()}
    return datasets.Dataset.from_dict(values, datasets.Features(kinds))
