"""Real uv, on the tiny packages of the test index."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_zero3
from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks import files, layout, uv
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.environment import Builder
from pytest_zero3.stacks.spec import INSTALLED, BuildError, NetworkError, parse_overrides
from tests.bisect.history import History, snapshot
from tests.stacks.fixtures import write_stack
from tests.stacks.packages import make_wheel

pytestmark = pytest.mark.usefixtures("project")


def build(file="old.toml", *overrides):
    with Cache() as cache:
        return Builder(cache).build(files.load(file)[0], parse_overrides(overrides))


def tiny(environment):
    return {name[3:]: v for name, v in environment.versions.items() if name.startswith("z3-")}


def python(environment, code):
    environ = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output([environment.python, "-c", code], env=environ, text=True).strip()


def test_the_date_fills_in_the_rest_but_not_pytest():
    environment = build()
    assert tiny(environment) == {
        "lib": "1.1",
        "hub": "1.0",
        "data": "1.0",
        "side": "1.0",
        "app": "1.0",
    }
    assert environment.versions["pytest"] == pytest.__version__


def test_only_torch_and_the_plugin_come_from_the_host():
    environment = build()
    code = "import importlib.util as u; print(getattr(u.find_spec('{}'), 'origin', None))"
    torch, plugin, other, checkout = (
        python(environment, "import os; os.chdir('/'); " + code.format(name))
        for name in ("torch", "pytest_zero3", "deepspeed", "tests")
    )
    host_torch = importlib.metadata.distribution("torch").locate_file("torch/__init__.py")
    assert Path(torch).resolve() == host_torch.resolve()
    assert Path(plugin).resolve() == Path(pytest_zero3.__file__).resolve()
    assert (other, checkout) == ("None", "None")


def test_a_stack_may_pin_its_own_torch():
    environment = build(write_stack("own", 'torch = "0.0.1"'))
    assert python(environment, "import torch; print(torch.__version__)") == "0.0.1"
    assert "sympy" not in environment.versions


def test_a_pin_may_be_later_than_the_date():
    assert tiny(build(write_stack("late", 'z3-lib = "1.4"'))) == {
        "lib": "1.4",
        "hub": "1.0",
        "side": "1.0",
    }


def test_an_override_changes_only_its_package():
    environment = build("old.toml", "z3-lib==1.4")
    assert environment.changes == {"z3-lib": ("1.1", "1.4")}
    assert subprocess.check_output([environment.root / "bin" / "z3-app"], text=True) == "1.4\n"
    assert build("old.toml", "z3-lib==1.1").root == build().root


def test_a_late_override_moves_what_it_must_to_its_own_day():
    environment = build("old.toml", "z3-lib==2.0")
    assert tiny(environment) == {
        "lib": "2.0",
        "hub": "2.0",
        "data": "2.0",
        "side": "1.0",
        "app": "1.0",
    }
    assert environment.describe_forced() == ["z3-data 1.0 -> 2.0", "z3-hub 1.0 -> 2.0"]
    assert environment.unmet() == ["z3-app 1.0 asks for z3-lib<2"]


def test_the_installed_stack_is_the_host_under_the_overrides():
    with Cache() as cache:
        environment = Builder(cache).build(INSTALLED, parse_overrides(["z3-side==1.0"]))
    assert environment.changes == {"z3-side": (None, "1.0")}
    assert environment.versions["deepspeed"] == importlib.metadata.version("deepspeed")


def test_a_checkout_is_built_with_its_uncommitted_work_and_left_alone(project):
    history = History(project / "clone", backend="setuptools")
    history.commit("first", "STATE = 'committed'")
    roots = []
    for state in ("edited", "edited again", "edited"):
        (history.folder / "z3_lib" / "__init__.py").write_text(f"STATE = {state!r}")
        before = snapshot(history.folder)
        environment = build("old.toml", "./clone")
        assert python(environment, "import z3_lib; print(z3_lib.STATE)") == state
        assert snapshot(history.folder) == before
        roots.append(environment.root)
    assert roots[0] == roots[2] != roots[1]


def test_a_linked_folder_is_built_too_outside_git(project):
    history = History(project / "export", backend="setuptools")
    history.commit("first", "")
    shutil.rmtree(history.folder / ".git")
    (history.folder / "z3_lib" / "__init__.py").write_text("STATE = 'linked'")
    (history.folder / "z3_lib").rename(history.folder / "source")
    (history.folder / "z3_lib").symlink_to("source")
    assert python(build("old.toml", "./export"), "import z3_lib; print(z3_lib.STATE)") == "linked"


def test_a_wheel_is_an_override_too(project):
    wheel = make_wheel(project, "z3-lib", "7.0")
    assert build("old.toml", wheel.name).versions["z3-lib"] == "7.0"


def test_a_pin_on_a_git_head_follows_it(project):
    history = History(project / "upstream")
    file = write_stack("heads", f'z3-lib = "git+{history.folder.as_uri()}"', date=None)
    for number in (1, 2):
        history.commit("next", f"NUMBER = {number}")
        assert python(build(file), "import z3_lib; print(z3_lib.NUMBER)") == str(number)


def test_a_cached_stack_needs_neither_uv_nor_the_index(index, monkeypatch):
    first = build("old.toml", "z3-lib==2.0")
    requests = index.requests
    monkeypatch.delattr(uv, "run")
    Path("renamed.toml").write_text(Path("old.toml").read_text())
    assert build("renamed.toml", "z3-lib==2.0").root == first.root
    assert index.requests == requests


def test_bytecode_is_written_once_for_all_stacks():
    one, other = build(), build(write_stack("other", 'z3-lib = "1.1"'))
    assert one.root != other.root
    code = "import z3_lib, os; print(os.stat(z3_lib.__cached__).st_ino)"
    assert python(one, code) == python(other, code)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ('z3-lib = "1.7"', r"bad.toml: pins.z3-lib: z3-lib has no release 1.7; .* 1.4, 2.0"),
        (
            'z3-lib = "1.1"\nz3-hub = "2.0"\nz3-side = "1.0"',
            r"bad.toml: pins.z3-lib, pins.z3-hub: conflict: .*z3-hub<2",
        ),
    ],
)
def test_a_stack_that_cannot_resolve_names_its_keys(pins, message):
    with pytest.raises(BuildError, match=message):
        build(write_stack("bad", pins))


def test_an_override_that_does_not_exist():
    with pytest.raises(BuildError, match=r"--with z3-lib==9: z3-lib has no release 9; .* 2.2"):
        build("old.toml", "z3-lib==9")


@pytest.mark.usefixtures("offline")
def test_no_network():
    with pytest.raises(NetworkError, match=r"old.toml.*a download failed; check the network"):
        build()


def test_concurrent_builds_give_one_environment():
    file = write_stack("racing", 'z3-side = "2.0"')
    command = [sys.executable, "-m", "pytest_zero3", "matrix", file, "--build-only"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen(command, **pipes) for _ in range(3)]
    outs, errs = zip(*(racer.communicate() for racer in racers), strict=True)
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert set(outs) == {f"{build(file).python}\n"}
    assert "".join(errs).count("installing") == 1


def test_a_killed_build_leaves_nothing_that_looks_built():
    file = write_stack("killed", 'z3-hub = "1.0"')
    before = Cache().entries("envs")
    die = (
        "import os; from pytest_zero3.stacks import layout; from pytest_zero3.cli import main;"
        f"layout._link = lambda *args: os._exit(9); main(['matrix', {file!r}, '--build-only'])"
    )
    assert subprocess.run([sys.executable, "-c", die], check=False).returncode == 9
    assert Cache().entries("envs") == before
    assert (layout.links(build(file).root) / "torch").is_dir()


def test_cleaning_spares_the_host_other_files_and_a_cache_in_use(zero3, project, monkeypatch):
    monkeypatch.setenv("ZERO3_CACHE_DIR", str(project))
    root = build().root
    assert f"{root}  old" in zero3("matrix", "--list-cache").out
    with Cache(), pytest.raises(Zero3Error, match="another zero3 is using"):
        Cache().clean()
    torch = (layout.links(root) / "torch" / "__init__.py").resolve()
    assert zero3("matrix", "--clean-cache").out.startswith("Removed 1 environment")
    assert zero3("matrix", "--list-cache").out == ""
    assert not root.exists()
    assert torch.exists()
    assert Path("old.toml").exists()


def with_python(spec):
    file = Path(write_stack("other", 'z3-lib = "1.1"'))
    file.write_text(f'python = "{spec}"\n{file.read_text()}')
    return str(file)


def test_another_python_without_torch_gets_its_own(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    environment = build(with_python("bare/bin/python"), "z3-lib==1.2")
    assert (environment.versions["z3-lib"], environment.versions["torch"]) == ("1.2", "0.0.1")
    assert python(environment, "import pytest_zero3, pytest; print('imported')") == "imported"


def test_the_running_pythons_version_means_the_running_python():
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    assert build(with_python(version)).versions["torch"] == build().versions["torch"]


def test_a_python_that_is_not_here_is_named_with_the_fix():
    with pytest.raises(
        BuildError, match=r"other\.toml: python: there is no Python 3\.99 here; put"
    ):
        build(with_python("3.99"))
