"""A patch whose target has moved is an error, and never silently left out."""

import re
import sys
import uuid
from importlib import import_module
from pathlib import Path

import pytest

import pytest_zero3
from pytest_zero3 import Zero3Error, libraries
from pytest_zero3.patching import apply
from pytest_zero3.patching.registry import PATCHES, Patch, Scope


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Registers a patch on a new library of version 2, and returns that library's name."""
    name = f"lib{uuid.uuid4().hex}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("__version__ = '2'")
    (tmp_path / name / "part.py").write_text("def answer(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "version", lambda name: "2")
    monkeypatch.setattr(apply, "_missing", [])

    def patch(target, versions=""):
        made = Patch(
            "test", Scope.TEST, [f"{name}.{target}"], "", (versions and name + versions) or None
        )
        monkeypatch.setitem(PATCHES, "test", made)
        apply.wrap("test")(lambda wrapped, *_: wrapped() + 1)
        return name

    return patch


@pytest.mark.parametrize(
    ("target", "versions", "answer"),
    [("part:answer", "", 2), ("part:answer", "<2", 1), ("part:gone", "<2", 1), ("gone:a", "<2", 1)],
)
def test_a_patch_applies_on_its_versions(library, target, versions, answer):
    assert import_module(f"{library(target, versions)}.part").answer() == answer
    apply.require_targets()


@pytest.mark.parametrize("target", ["part:gone", "gone:answer"])
def test_a_missing_target_is_an_error_even_if_the_import_is_tried_again(library, target):
    name = library(target, ">=1")
    with pytest.raises(Zero3Error, match=rf"patch 'test' needs {name}\.\w*:?gone, which {name} 2"):
        import_module(f"{name}.part")
    assert f"{name}.part" not in sys.modules
    import_module(f"{name}.part")
    with pytest.raises(Zero3Error, match="patch 'test' needs"):
        apply.require_targets()


def test_every_registered_patch_has_code_and_a_reason():
    sources = "".join(each.read_text() for each in Path(pytest_zero3.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'\b(?:wrap|edit)\("([\w-]+)"\)', sources)) == PATCHES.keys()
    assert all(patch.reason.endswith(".") and patch.targets for patch in PATCHES.values())
