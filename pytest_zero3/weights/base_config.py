"""Finding the config of the model that an adapter was trained on, without the network."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.formats.files import HEADER_LIMIT, peek, read_json, refuse

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_config(name: object, revision: object = None) -> Path | None:
    """The ``config.json`` of a folder, or of a Hub model that is in this machine's cache."""
    if not isinstance(name, str) or not name or "\0" in name:
        return None
    if os.path.isfile(file := os.path.join(name, "config.json")):
        return Path(file)
    if os.path.exists(name) or not HUB_NAME.fullmatch(name):
        return None
    try:
        from huggingface_hub import try_to_load_from_cache

        wanted = revision if isinstance(revision, str) else None
        cached = try_to_load_from_cache(name, "config.json", revision=wanted)
    except (ImportError, OSError, ValueError):
        return None
    return Path(cached) if isinstance(cached, str) else None


def config_of(name: object, revision: object = None) -> dict[str, Any] | None:
    try:
        return read_json(file) if (file := find_config(name, revision)) else None
    except (Damaged, Zero3Error):  # It is not the checkpoint under test.
        return None


def given_config(name: str) -> dict[str, Any]:
    """The config that a user names: a file, a folder or a cached Hub model."""
    file = Path(name) if os.path.isfile(name) else find_config(name)
    if file is None:
        raise refuse(name, "no config.json there; give the base model's folder or its config.json")
    return json_object(file)


def json_object(file: Path) -> dict[str, Any]:
    """A config as a user may have saved it, in any Unicode encoding."""
    try:
        if peek(file)[1] > HEADER_LIMIT:
            raise ValueError(f"larger than {HEADER_LIMIT:,} bytes")
        return dict(json.loads(file.read_bytes()))
    except (Damaged, ValueError, TypeError, RecursionError) as error:
        cause = error.findings[0].message if isinstance(error, Damaged) else error
        raise refuse(
            file, f"not a JSON object ({cause}); correct it, or give another config"
        ) from None
