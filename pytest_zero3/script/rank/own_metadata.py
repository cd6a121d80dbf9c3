"""Lets a checkout ask for its own version, as it can after ``pip install -e``."""

from __future__ import annotations

import sys
import tempfile
from importlib import metadata
from pathlib import Path

from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import note


def add(plan: Plan) -> None:
    for name, version in plan.projects.items():
        if name not in LIBRARIES and not any(metadata.distributions(name=name)):
            sys.path.append(tempfile.mkdtemp(prefix="project-", dir=plan.scratch))
            (folder := Path(sys.path[-1], f"{name.replace('-', '_')}-{version}.dist-info")).mkdir()
            fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            (folder / "METADATA").write_text(fields)
            note(f"the project {name} here counts as installed, at version {version}")
