import importlib
import sys

import pytest

from pytest_zero3.world.worker import imported, preload


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(imported, "_noted", {})
    monkeypatch.setattr(imported, "_size", 0)
    monkeypatch.syspath_prepend(tmp_path)

    def load(name, version):
        (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
        importlib.invalidate_caches()
        importlib.import_module(name)

    yield load
    for name in [name for name in sys.modules if name.startswith("made_")]:
        del sys.modules[name]


def test_a_child_learns_what_is_new_and_reports_all(load):
    load("made_early", "1")
    assert "made_early" in imported.since_bookmark()
    imported.bookmark()
    load("made_in_the_host", "2")
    imported.bookmark()
    del sys.modules["made_early"]  # so that a count of modules would mislead
    load("made_first", "3")
    load("made_second", "4")

    assert imported.since_bookmark() == ["made_first", "made_second"]
    found = {name: each["version"] for name, each in imported.packages().items() if "made_" in name}
    assert found == {
        "made_early": "1",
        "made_in_the_host": "2",
        "made_first": "3",
        "made_second": "4",
    }


def test_a_host_keeps_only_so_many_architectures(monkeypatch):
    monkeypatch.setattr(preload, "_architectures", set())
    first = [f"transformers.models.kind{n}" for n in range(preload.MOST_ARCHITECTURES)]
    assert list(preload.worth_keeping(first)) == first
    later = ["transformers.models.late.modeling_late", "peft.tuners", f"{first[0]}.modeling"]
    assert list(preload.worth_keeping(later)) == later[1:]
