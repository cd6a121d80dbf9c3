"""Fixtures for every test that builds a stack of tiny packages.

On the index, ``z3-lib`` plays the library under test. Its ``size()`` is wrong from 1.2 until 2.1.
"""

import atexit
import functools
import os
import socket
from dataclasses import dataclass

import pytest

from pytest_zero3.cli import main
from tests.stacks.packages import Index

WHOLE, EMPTY = "def size(): return 8", "def size(): return 0"
TEST = "import z3_lib\n\ndef test_size():\n    assert z3_lib.size() == 8\n"
#: These stacks start no worlds, so they go without the plugin's heavy requirements.
LIGHT = "deepspeed = false\nnumpy = false\nsafetensors = false\nhypothesis = false\n"


def _publish(index):
    for version, date in [("1.0", "2025-01-01"), ("1.5", "2025-05-01"), ("2.0", "2025-06-01")]:
        index.publish("z3-hub", version, date)
    index.publish("z3-hub", "2.5", "2025-12-01")
    index.publish("z3-data", "1.0", "2025-01-01", requires=["z3-hub<2"])
    index.publish("z3-data", "2.0", "2025-06-02", requires=["z3-hub>=2"])
    index.publish("z3-side", "1.0", "2025-01-01")
    index.publish("z3-side", "2.0", "2025-05-01")
    tool = {"{info}/entry_points.txt": "[console_scripts]\nz3-app = z3_app:main\n"}
    source = "def main():\n    import z3_lib\n    print(z3_lib.__version__)"
    index.publish("z3-app", "1.0", "2025-01-01", source, ["z3-lib<2"], tool)
    for version, date, source, hub in [
        ("1.0", "2025-01-10", WHOLE, "<2"),
        ("1.1", "2025-02-10", WHOLE, "<2"),
        ("1.2rc1", "2025-03-01", EMPTY, "<2"),
        ("1.2", "2025-03-10", EMPTY, "<2"),
        ("1.3", "2025-04-10", "import a_module_that_was_forgotten", "<2"),
        ("1.4", "2025-05-10", EMPTY, "<2"),
        ("2.0", "2025-06-10", EMPTY, ">=2"),
        ("2.1", "2025-07-10", WHOLE, ">=2"),
        ("2.2", "2025-08-10", WHOLE, ">=2"),
    ]:
        index.publish("z3-lib", version, date, source, [f"z3-hub{hub}", "z3-side", "torch"])
    index.publish("torch", "0.0.1", "2025-01-01")


@functools.cache
def _serve(folder):
    folder.mkdir()
    index = Index(folder)
    atexit.register(index.close)
    _publish(index)
    return index


@pytest.fixture
def index(tmp_path_factory):
    """One for the whole session, since its URL is part of every key in the cache."""
    return _serve(tmp_path_factory.getbasetemp() / "index")


@pytest.fixture
def project(index, tmp_path, tmp_path_factory, monkeypatch):
    """The current folder, with a stack ``old.toml`` and a test. The cache is the session's."""
    monkeypatch.setenv("ZERO3_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "stack-cache"))
    monkeypatch.setenv("UV_INDEX", index.url)
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")
    monkeypatch.chdir(tmp_path)
    write_stack("old", 'z3-lib = "1.1"\nz3-data = "*"\nz3-app = "*"')
    (tmp_path / "test_lib.py").write_text(TEST)
    return tmp_path


def write_stack(name, pins, date="2025-03-31"):
    with open(f"{name}.toml", "w") as file:
        file.write(f"{f'date = {date}' if date else ''}\n[pins]\n{LIGHT}{pins}\n")
    return f"{name}.toml"


@pytest.fixture
def offline(project, monkeypatch):
    """Every index is a port of our own that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("UV_INDEX", "UV_DEFAULT_INDEX"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}/")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        yield


@dataclass
class Done:
    status: int
    out: str
    err: str


@pytest.fixture
def zero3(capsys):
    def run(*args):
        status = main([str(arg) for arg in args])
        return Done(status, *capsys.readouterr())

    return run
