"""Which packages a failed tiny run gets for its next attempt."""

import pytest

from pytest_zero3.script import listed
from pytest_zero3.script.lacking import outgrown, requirements, too_old

USED = {"torch": "2.9.1+cpu", "deepspeed": "0.17.1", "trl": "0.11.4"}
DEMAND = (
    "ImportError: deepspeed>=0.10.0,<=0.16.9 is required for a normal functioning of this module, "
    "but found deepspeed==0.17.1.\nTo fix: run `pip install deepspeed>=0.10.0,<=0.16.9`."
)


@pytest.mark.parametrize(
    ("said", "wanted"),
    [
        ("ModuleNotFoundError: No module named 'sklearn.metrics'", ["scikit-learn"]),
        ("ModuleNotFoundError: No module named 'PIL'", ["pillow"]),
        ("ImportError: \nX requires the Torchvision library", ["torchvision==0.24.1"]),
        (
            "PackageNotFoundError: No package metadata was found for The 'qwen_vl_utils>=0.0.14'",
            ["qwen-vl-utils"],
        ),
        ("ImportError: Install it with `pip install -U num2words`.", ["num2words"]),
        (DEMAND, ["deepspeed>=0.10.0,<=0.16.9"]),
        ("ImportError: Using the `Trainer` requires `trl>=1.1.0`: Please", ["trl>=1.1.0"]),
        ("ImportError: pyarrow requires NumPy 2.0 or newer, found 1.26.4", ["numpy>=2.0"]),
        ("ImportError: Please upgrade by running `pip install -U 'trl>=0.16.0'`.", ["trl>=0.16.0"]),
        ("ImportError: Please install the `math_verify` package to use it", ["math-verify"]),
        ("ImportError: Using it requires `trl>=1.1.0.dev0`", ["trl>=1.1.0.dev0"]),
        # A stranger may own these names, and no other torch can be had.
        ("ModuleNotFoundError: No module named 'utils'", []),
        ("ImportError: run pip install reqeusts", []),
        (DEMAND.replace("deepspeed", "torch"), []),
        ("ModuleNotFoundError: No module named 'trl.rewards'", []),
    ],
)
def test_what_is_added(said, wanted):
    assert requirements([said], USED, []) == wanted


def test_nothing_overrides_with():
    assert requirements([DEMAND], USED, ["deepspeed"]) == []


def test_a_library_that_the_script_has_outgrown():
    said = [
        "ImportError: cannot import name 'ScriptArguments' from 'trl' (trl/__init__.py)",
        "ModuleNotFoundError: No module named 'peft.optimizers'",
        "ModuleNotFoundError: No module named 'lightning'",
        "ImportError: cannot import name 'load' from 'utils' (utils.py)",
    ]
    assert outgrown(said) == {"trl", "peft"}


@pytest.mark.parametrize(
    ("said", "names"),
    [
        ("TypeError: PPOConfig.__init__() got an unexpected keyword argument 'a'", {"trl"}),
        ("TypeError: LoraConfig.__init__() got an unexpected keyword argument 'a'", {"peft"}),
        (
            "TypeError: Accelerator.__init__() got an unexpected keyword argument 'a'",
            {"accelerate"},
        ),
        ("Zero3Error: transformers 4.27.4 has no model type 'llama'; use", {"transformers"}),
        ("AttributeError: module trl has no attribute SFTConfig", {"trl"}),
        ("ImportError: Please install trl from source using: `pip install git+x`", {"trl"}),
        ("TypeError: forward() got an unexpected keyword argument 'a'", set()),
        (
            "ValueError: Some keys are not used by the HfArgumentParser: ['a']",
            {"trl", "llamafactory", "llmtuner", "ms-swift", "axolotl"},
        ),
    ],
)
def test_an_argument_that_a_release_lacks(said, names):
    assert outgrown([said]) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_package_that_the_project_lists_is_no_guess(tmp_path, encoding):
    lines = [
        "Art >= 6.0  # banners",
        "--extra-index-url https://example.org",
        "-e .",
        "own @ git+https://example.org/own",
        "windows-only; sys_platform == 'win32'",
        "hashed_one==1.0 \\",
        "    --hash=sha256:00",
        "flash-attn>=2",
    ]
    (tmp_path / "requirements.txt").write_text("\r\n".join(lines), encoding)
    (tmp_path / "requirements-dev.txt").write_text("art==1\nunused")
    (tmp_path / "requirements-odd.txt").write_bytes(b"\0\1\0\0\0")
    names = "art", "own", "windows_only", "hashed_one", "flash_attn", "unlisted"
    said = [f"ModuleNotFoundError: No module named '{name}'" for name in names]
    wanted = requirements(said, USED, (), listed.packages(tmp_path))
    assert wanted == ["art>=6.0", "hashed-one==1.0"]
    assert requirements(said, USED, ["art", "hashed-one"], listed.packages(tmp_path)) == []


def test_a_framework_that_its_checkouts_script_has_outgrown():
    said = ["ImportError: cannot import name 'run_exp' from 'llmtuner' (llmtuner/__init__.py)"]
    assert outgrown(said) == {"llmtuner"}


def test_a_helper_that_lacks_a_module_is_too_old():
    said = ["ModuleNotFoundError: No module named 'huggingface_hub.errors'"]
    assert (too_old(said), outgrown(said)) == ({"huggingface-hub"}, set())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["torch", "optree>=0.9"]'),
        ("pyproject.toml", '[project.optional-dependencies]\ntrain = ["optree >= 0.9"]'),
        ("setup.py", "setup(name='art', install_requires=['optree>=0.9'], keywords=['art'])"),
        ("setup.py", "_deps = ['optree>=0.9']\nraise SystemExit"),
        ("requirements/train.txt", "optree>=0.9"),
    ],
)
def test_a_project_may_list_its_packages_elsewhere(tmp_path, name, text):
    (tmp_path / "requirements").mkdir()
    (tmp_path / "setup.py").write_text("print 'art'")
    (tmp_path / "pyproject.toml").write_text("project = 'art'")
    (tmp_path / name).write_text(text)
    assert listed.packages(tmp_path) == {"optree": "optree>=0.9"}


def test_the_oldest_release_that_a_project_allows():
    wanted = ["datasets>=2.14.6,<4", "peft==0.4.*", "trl>=0.12", "numpy", "absent==1"]
    used = {"datasets": "3.1.0", "peft": "0.13.2", "trl": "0.12.0", "numpy": "2.1.0"}
    assert listed.oldest(wanted, used) == ["datasets==2.14.6", "peft==0.4.*"]
