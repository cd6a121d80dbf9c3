"""Puts images into stand-in data, where the run is one on images."""

from __future__ import annotations

import io
import re
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_zero3.frames import source_of
from pytest_zero3.script.data_forms import IMAGE_FORMS, Row
from pytest_zero3.script.plan import USAGE_STATUS, Plan
from pytest_zero3.script.rank.journal import note, tell

#: Gemma 3 and Qwen3.5 have a vision tower too, but most people train them on text.
_MODELS = re.compile(r"vl|llava|mllama|omni|pali|idefics|glm4v")
_DATA = re.compile(r"llava|vqa|image|vision|mllm|caption|ocr|coco|rlhf.v|rlaif.v", re.IGNORECASE)
_NAMES = re.compile(r"\w-VL\b|[Ll][Ll]a[Vv][Aa]-|-Vision\b")
_COLUMN = re.compile(r"""\[["'](images?)["']\]""")
_PATH_COLUMN = re.compile(r"""(?:\[|\.get\()["']((?:image|img)(?:_path|_file|_name)?s?)["']""")
_READS_IMAGES = re.compile(r"Image\.open\(|process_vision_info\(|load_image\(")
#: Two of Qwen-VL's merged patches, to which its helpers would round any other size.
_SIDE = 56

#: The type of each model with a vision tower whose config the script has read.
seeing: set[str] = set()
_files: list[str] = []


def choose(choice: str | None, usual: str, name: str, mixed: Sequence[str] = ()) -> tuple[str, int]:
    """The form or file for a data set, and every how many rows hold an image, if any do.

    ``mixed`` names all the data sets that the run trains on together.
    """
    if choice in IMAGE_FORMS:
        return usual, IMAGE_FORMS[choice]
    if any(map(_DATA.search, mixed)) and not _DATA.search(name):
        return choice or usual, 0
    # The data is often loaded before any model that would tell.
    source = " ".join([*sys.argv, source_of(sys.argv[0])])
    is_named = _COLUMN.search(source) or _NAMES.search(source) or (seeing and _DATA.search(name))
    is_likely = bool(is_named) or any(map(is_for_images, seeing))
    return choice or usual, int(is_likely and not choice and usual != "text")


def is_for_images(model_type: str) -> bool:
    return bool(_MODELS.search(model_type))


def ask_for_torchvision(plan: Plan, *, is_needed: bool = True) -> None:
    """Where the run will be repeated with it, end now. Frameworks would swallow an ImportError."""
    if not find_spec("torchvision"):
        tell({"kind": "lacks", "module": "torchvision"})
        if is_needed and plan.adds_packages:
            print("images need torchvision, which this stack lacks", file=sys.stderr)
            sys.exit(USAGE_STATUS)


@cache
def png(number: int = 0, side: int = _SIDE) -> bytes:
    """Each number gives another image."""
    from PIL import Image

    drawn = Image.effect_mandelbrot((side, side), (-2 + number / 8, -1.5, 1, 1.5), 30)
    drawn.convert("RGB").save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def _announce(every: int) -> None:
    note(f"{'each' if every == 1 else 'every second'} row of the stand-in data holds an image")


def _write_image(plan: Plan) -> str:
    (file := Path(tempfile.mkdtemp(prefix="image-", dir=plan.scratch), "0.png")).write_bytes(png())
    _files.append(str(file))
    return _files[-1]


def meant_by(name: str) -> str | None:
    """Our image, where a script has put its own folder before the path."""
    return next(filter(name.endswith, _files), None)


def column_of_paths(source: str) -> str | None:
    """Where the rows of a script that reads images from files have their paths."""
    found = _PATH_COLUMN.search(source) if _READS_IMAGES.search(source) else None
    return found[1] if found else None


def as_paths(plan: Plan, rows: list[Row], column: str, every: int) -> list[Row]:
    """As LLaVA and its heirs take them: a path, and a tag in the question."""
    _announce(every)
    file = _write_image(plan)
    for row in rows[::every]:
        row[column] = [file] if column.endswith("s") else file
        for first in (each[0] for each in map(row.get, ("conversations", "messages")) if each):
            key = "value" if "value" in first else "content"
            first[key] = f"<image>\n{first[key]}"
    return rows


def as_files(plan: Plan, rows: list[Row], every: int) -> list[Row]:
    """As LLaMA-Factory and ms-swift take them: a list of paths, and a tag in the question."""
    if not every:
        return rows
    ask_for_torchvision(plan)
    _announce(every)
    file = _write_image(plan)

    def with_image(row: Row) -> Row:
        if "instruction" in row:
            return row | {"instruction": f"<image>{row['instruction']}", "images": [file]}
        first, *rest = row["messages"]
        asked = first | {"content": f"<image>{first['content']}"}
        return row | {"messages": [asked, *rest], "images": [file]}

    return [row | {"images": []} if n % every else with_image(row) for n, row in enumerate(rows)]


def as_column(plan: Plan, data: Any, every: int) -> Any:
    """As trl takes them: a column of a ``Dataset``, and messages made of parts."""
    used = _COLUMN.search(source_of(sys.argv[0]))
    datasets, name = sys.modules["datasets"], used[1] if used else "images"
    ask_for_torchvision(plan)
    _announce(every)
    image, rows = {"bytes": png(), "path": None}, data.to_list()
    for number, row in enumerate(rows):
        has_image = not number % every
        for messages in (each for each in row.values() if isinstance(each, list)):
            for message in messages:
                parts = [{"type": "image", "text": None}] if has_image else []
                parts = parts if message["role"] == "user" else []
                message["content"] = [*parts, {"type": "text", "text": message["content"]}]
        row[name] = [image] * has_image if name == "images" else image if has_image else None
    kind = datasets.Sequence(datasets.Image()) if name == "images" else datasets.Image()
    return datasets.Dataset.from_list(rows).cast_column(name, kind)
