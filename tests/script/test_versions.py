import datetime
from collections import defaultdict
from types import SimpleNamespace

import pytest
from packaging.version import Version

from pytest_zero3 import Zero3Error
from pytest_zero3.script import limits, stack, versions
from pytest_zero3.script.command import Command
from pytest_zero3.script.later import deepspeed_of_the_day, is_guessed, later_releases
from pytest_zero3.script.needs import Needs
from pytest_zero3.stacks import index
from pytest_zero3.stacks.spec import BuildError, parse_overrides


def read(text):
    return {name: str(each.version) for name, each in versions.read(text).first.items()}


@pytest.mark.parametrize(
    "text",
    [
        "peft==0.15.0\ntorch==2.6.0+cu124\n",
        "Package Version\n------- -------\npeft    0.15.0  /src/peft\ntorch   2.6.0\n",
        "Name: peft\nVersion: 0.15.0\nRequires: numpy\n---\nName: torch\n\nVersion: 2.6.0",
        "peft  0.15.0  pypi_0  pypi\npytorch  2.6.0  py3.11_cuda12",
        "- PEFT version: 0.15.0\n- PyTorch version (GPU?): 2.6.0+cu124 (True)",
        "- `peft` version: 0.15.0\n- PyTorch version (accelerator?): 2.6.0 (CUDA)",
        "peft info ........... 0.15.0, unknown\ntorch version ....... 2.6.0+cu124\n"
        "deepspeed wheel compiled w. ...... torch 2.4, cuda 12.1",
        f"peft 0.15.0 torch 2.6.0\ndeepspeed info {'.' * 200} unknown",
        "With deepspeed zero3 on PEFT v0.15.0 and torch 2.6.0.",
        "我的peft版本为0.15.0，torch：2.6.0报错\ntrl在这里还没有安装而且模型的大小是1.5",  # noqa: RUF001
        "| peft | 0.15.0 |\n| **torch** | 2.6.0 |",
        "peft 0.15.0 torch 2.6.0\n#- PyTorch Lightning Version (e.g., 1.5.0):",
        'File "/lib/python3.11/site-packages/trl/x.py", line 4.2\npeft: 0.15.0, torch: 2.6.0',
    ],
)
def test_every_form_says_the_same(text):
    assert read(text) == {"peft": "0.15.0", "torch": "2.6.0"}


def test_names_that_contain_other_names():
    text = "sentence-transformers==3.0.1\npytorch_lightning==2.4.0\nlightning-utilities==0.11.9"
    assert read(text) == {
        "sentence-transformers": "3.0.1",
        "pytorch-lightning": "2.4.0",
        "lightning-utilities": "0.11.9",
    }


def test_lightnings_issue_form():
    assert read("What version are you seeing the problem on?\n\nv2.0\n") == {"lightning": "2.0"}


RELEASES = {
    "peft": {"0.14.0": "2024-12-06", "0.15.0": "2025-03-19", "0.15.1": "2025-03-27"},
    "transformers": {"4.26.0": "2023-01-24", "4.48.0": "2025-01-10", "4.49.0": "2025-02-17"},
    "deepspeed": {"0.15.4": "2024-11-08"},
    "safetensors": {"0.4.1": "2023-11-27"},
    "llamafactory": {"0.9.2": "2025-03-11", "0.9.3": "2025-06-16", "0.9.4": "2025-12-31"},
    "ms-swift": {"1.0.0": "2023-08-02", "2.4.2": "2024-09-18", "3.0.0": "2024-12-23"},
}
CONFLICTS = [
    ("accelerate==0.17.1", "safetensors==0.4.1"),
    ("transformers==4.48.0", "safetensors==0.4.1"),
    ("peft==0.15.1", "transformers==4.48.0"),
    ("llamafactory==0.9.2", "peft==0.15.0"),
    ("llamafactory>=0.9.2", "peft==0.15.0"),
]


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def releases(name):
        days = RELEASES[name].items()
        return [index.Release(Version(v), datetime.date.fromisoformat(d), False) for v, d in days]

    class Builder:
        def base(self, stack):
            pins = {str(pin.requirement) for pin in stack.pins}
            for pair in CONFLICTS:
                if pins.issuperset(pair):
                    raise BuildError(f"conflict: {' needs another '.join(pair)}")
            if "accelerate==0.17.1" in pins and str(stack.date) < "2023-03":
                raise BuildError("conflict: no huggingface-hub of that day will do")
            has_av = pins & {"einops", "llamafactory==0.9.3"}
            if "jieba" in pins or (has_av and "av!=14.4.0" not in pins):
                raise BuildError("Failed to build `av==14.4.0`")
            exact = dict(each.split("==") for each in pins if "==" in each)
            return SimpleNamespace(versions=defaultdict(lambda: "1", exact, safetensors="0.4.3"))

    def run(text, script="", overrides=(), framework=None):
        (report := tmp_path / "report.txt").write_text(text)
        (tmp_path / "train.py").write_text(script)
        said, overrides = [], parse_overrides(overrides)
        needs = Needs.of(Command(("train.py",)), tmp_path)
        needs = Needs(named=frozenset([framework])) if framework else needs
        made = stack.choose(None, report, overrides, needs, Builder(), said.append)
        return {str(pin.requirement) for pin in made.pins}, str(made.date), "\n".join(said)

    monkeypatch.setattr(index, "releases", releases)
    return run


def test_what_torch_requires_is_left_to_torch(choose):
    pins, _, _ = choose("peft 0.15.0\ntyping_extensions==4.10.0", "import typing_extensions")
    assert pins == {"peft==0.15.0", "deepspeed"}


@pytest.mark.parametrize(("day", "is_bound"), [("2024-06-17", True), ("2024-09-01", False)])
def test_numpy_2_is_not_taken_in_its_first_month(choose, day, is_bound):
    assert ("numpy<2" in choose(f"date: {day}")[0]) == is_bound


def test_the_newest_release_dates_the_gaps(choose):
    pins, date, _ = choose("peft 0.15.0, transformers 4.49.0\nwandb==0.1.0", "import trl, helper")
    assert pins == {"peft==0.15.0", "transformers==4.49.0", "accelerate", "deepspeed", "trl"}
    assert date == "2025-03-19"


def test_conflicts_and_stand_ins_are_shown(choose):
    pins, _, said = choose("peft 0.14.0\npeft 0.15.1\ntransformers 4.49.0.dev0\ndeepspeed 0.7.5")
    assert {"peft==0.14.0", "transformers==4.48.0", "deepspeed==0.8.3"} < pins
    assert "peft is 0.14.0 on line 1 and 0.15.1 on line 2" in said
    assert "4.49.0.dev0 is no release, so 4.48.0 is used" in said
    assert "deepspeed 0.7.5 is too old" in said


def test_a_version_that_does_not_exist_is_named_and_can_be_replaced(choose):
    text = "transformers 4.49.0\npeft 0.14.7"
    with pytest.raises(Zero3Error, match=r"report\.txt:2: peft has no release 0\.14\.7"):
        choose(text)
    assert "transformers==4.49.0" in choose(text, overrides=["peft==0.14.0"])[0]


def test_a_text_that_names_only_torch_keeps_that_version(tmp_path):
    (report := tmp_path / "report.txt").write_text("torch 2.4.0")
    made = stack.choose(None, report, [], Needs(), None, print)
    assert (made.name, limits.loads_any_class(made)) == ("installed", True)


def test_a_text_without_versions_says_so(choose):
    pins, _, said = choose("some keys are missing")
    assert not pins
    assert "so the stack is 'installed'" in said


@pytest.mark.parametrize(
    "text",
    [
        *("date: 2025-02-07", "\ufeff- Date:  2025-02-07\r", "someone\nopened on Feb 7, 2025"),
        *(
            "\n2025-02-07\r\nIt hangs",
            "2025年2月7日",
            "**Date:** February 7, 2025",
            "date: 2025/2/7",
        ),
        *("someone commented on 7 Feb 2025", '{"createdAt": "2025-02-07T08:00:00Z"}'),
        "someone commented on Mar 1, 2025\ndate: 2025-02-07",
        *("date: February 7th, 2025", "Date: Fri, 7 Feb 2025", "date: 7-Feb-2025"),
        *("date: `2025-02-07`", "date\uff1a2025-02-07", "date: 20250207"),
    ],
)
def test_the_reports_day_stands_in_for_its_versions(choose, text):
    assert choose(text, "import trl")[:2] == ({"deepspeed", "trl"}, "2025-02-07")
    assert choose(f"{text}\npeft 0.14.0")[1] == "2024-12-06"


@pytest.mark.parametrize("line", ['date = "2023-01-01"', "    date=20230101,", 'date = "1/2/2023"'])
def test_a_scripts_variable_is_not_the_reports_day(choose, line):
    _, day, said = choose(f"opened on Feb 7, 2025\n```python\n{line}\n```", "import trl")
    assert day == "2025-02-07"
    assert "is not read" not in said


def test_a_version_without_its_leading_zero(choose):
    pins, _, said = choose("deepspeed 15.4")
    assert ("deepspeed==0.15.4" in pins, "15.4 is no release, so 0.15.4" in said) == (True, True)


def test_september_as_people_shorten_it(choose):
    assert choose("date: Sept. 7, 2024")[1] == "2024-09-07"


@pytest.mark.parametrize(
    "text", ["2025-02-07 10:00:01 INFO", "a\n2025-02-07", "    date = today()", "date: str"]
)
def test_what_is_not_surely_its_day_is_none(choose, text):
    said = choose(text)[2]
    assert "add a line to it such as: date:" in said
    assert "is not read" not in said


@pytest.mark.parametrize("day", ["2025-02-31", "02/07/2025", "7.2.25", "Feb 2025", "2025-02"])
@pytest.mark.parametrize("more", ["", "peft 0.14.0", "opened on Mar 1, 2025"])
def test_a_date_line_that_gives_no_sure_day_is_named(choose, day, more):
    said = choose(f"It hangs\n\ndate: {day}\n{more}")[2]
    assert f"the date on line 3, {day!r}, is not read: write it as year-month-day" in said
    assert "add a line" not in said


def test_a_helpers_pin_gives_way_to_a_replacement(choose):
    pins, _, said = choose("accelerate 0.15.0\nsafetensors 0.4.1")
    assert {"accelerate==0.17.1", "safetensors>=0.4.1"} < pins
    assert "safetensors==0.4.1 does not fit the rest, so 0.4.3 is used" in said


def test_the_libraries_that_a_report_is_about_do_not(choose):
    with pytest.raises(BuildError, match=r"no set of these versions works together: .*peft==0\.15"):
        choose("peft 0.15.1\ntransformers 4.48.0")


def test_a_helper_gives_way_before_a_build_from_git(choose):
    pins, _, _ = choose("transformers 4.49.0.dev0\nsafetensors 0.4.1")
    assert {"transformers==4.48.0", "safetensors>=0.4.1"} < pins


def test_usual_packages_are_installed_but_no_unknown_or_local_one(choose, tmp_path):
    (tmp_path / "evaluate.py").touch()
    script = "import evaluate, nobodys_package, diffusers\nfrom sklearn.metrics import f1_score"
    pins, _, _ = choose("peft 0.15.0", script)
    assert pins == {"peft==0.15.0", "deepspeed", "diffusers", "transformers", "scikit-learn"}


@pytest.mark.parametrize(
    ("text", "chosen", "later"),
    [
        ("transformers 4.49.0.dev0\npeft 0.14.0", [], ["transformers==4.49.0"]),
        ("peft 0.14.1.dev0", [], ["peft==0.15.0"]),
        ("peft 0.14.1.dev0", ["peft"], []),
        ("peft 0.15.2.dev0\ntorch 2.3.0.dev20240101\naccelerate 0.15.0.dev0", [], []),
    ],
)
def test_the_release_after_a_build_from_git(choose, tmp_path, text, chosen, later):
    choose(text)
    assert later_releases(tmp_path / "report.txt", chosen, {}) == later


def test_an_old_report_keeps_the_libraries_of_its_day(choose):
    pins, date, _ = choose("date: 2023-01-25", "import transformers")
    assert (pins > {"transformers==4.26.0", "accelerate==0.17.1"}, date) == (True, "2023-03-14")


def test_a_release_that_cannot_be_compiled_is_passed_over(choose):
    assert "av!=14.4.0" in choose("peft 0.14.0", "import einops")[0]
    pins, _, said = choose("peft 0.14.0", "import jieba")
    assert (pins, "these are left out: jieba" in said) == ({"peft==0.14.0", "deepspeed"}, True)


def test_that_holds_for_the_framework_after_a_build_from_git_too(choose):
    pins = choose("llamafactory 0.9.3.dev0, peft 0.15.0", framework="llamafactory")[0]
    assert pins > {"llamafactory==0.9.3", "peft==0.15.0", "av!=14.4.0"}


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("date: 2024-10-06", "2.4.2"),
        ("date: 2023-09-01", "1.5.4"),
        ("date: 2025-01-01", "2.6"),
        ("peft 0.14.0", "2.6"),
    ],
)
def test_an_old_report_gets_the_framework_of_its_day(choose, text, first):
    assert f"ms-swift>={first}" in choose(text, framework="ms-swift")[0]


@pytest.mark.parametrize(
    ("text", "later"), [("date: 2024-12-20", ["peft==0.15.0"]), ("peft 0.14.0", [])]
)
def test_a_script_from_a_checkout_of_no_given_version(choose, tmp_path, text, later):
    choose(text)
    report = tmp_path / "report.txt"
    assert later_releases(report, [], {"peft": "0.14.0"}, {"peft"}) == later
    assert is_guessed(report, [], "peft==0.15.1") == bool(later)
    assert not is_guessed(report, ["peft"], "peft==0.15.1")


@pytest.mark.parametrize(
    ("text", "told", "used", "later"),
    [
        ("date: 2024-12-04", [], "0.14.4", ["deepspeed==0.15.4"]),
        ("date: 2024-12-04", [], "0.15.1", []),
        ("date: 2024-12-04", ["deepspeed"], "0.14.4", []),
        ("date: 2024-12-04\ndeepspeed 0.14.4", [], "0.14.4", []),
        ("peft 0.14.0", [], "0.14.4", []),
    ],
)
def test_the_deepspeed_of_a_reports_day(choose, tmp_path, text, told, used, later):
    (report := tmp_path / "report.txt").write_text(text)
    assert deepspeed_of_the_day(report, told, {"deepspeed": used}) == later


def test_an_outgrown_library_becomes_that_of_the_reports_day(choose, tmp_path):
    (report := tmp_path / "report.txt").write_text("transformers 4.48.0\ndate: 2025-04-01")
    assert later_releases(report, (), {"peft": "0.14.0"}, ["peft"]) == ["peft==0.15.1"]


@pytest.mark.parametrize(
    ("text", "script", "day"),
    [
        ("deepspeed 0.15.4", "import trl", "2025-04-01"),
        ("deepspeed 0.15.4", "import deepspeed, torch", "2024-11-08"),
        ("deepspeed 0.15.4, peft 0.14.0", "import trl", "2024-12-06"),
    ],
)
def test_deepspeed_alone_does_not_date_the_libraries_above_it(choose, text, script, day):
    assert choose(f"{text}\ndate: 2025-04-01", script)[1] == day


def test_a_version_that_is_too_old_leaves_the_day_to_the_report(choose, tmp_path):
    pins = choose("accelerate 0.15.0\ndate: 2023-01-25", "import transformers")[0]
    assert "transformers==4.26.0" in pins
    assert is_guessed(tmp_path / "report.txt", [], "accelerate==1.9.0")


def test_a_helper_that_is_added_is_resolved_with_the_rest(choose):
    assert {"einops", "av!=14.4.0"} < choose("peft 0.14.0", overrides=["einops"])[0]


def test_a_projects_imports_are_followed_into_its_packages(tmp_path):
    files = {
        "train.py": "import dataclasses\nfrom project.cli import main",
        "src/project/__init__.py": "from . import data",
        "src/project/data.py": "from .tools.log import start\nLlamaTokenizer",
        "src/project/tools/log.py": "import wandb",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    needs = Needs.of(Command(("train.py",)), tmp_path)
    assert (needs.named, needs.modules) == ({"wandb", "sentencepiece"}, {"project", "wandb"})


@pytest.mark.parametrize(
    "text", ["date: 2023-01-06", "transformers 4.49.0, huggingface_hub 0.11.1"]
)
def test_a_hub_library_too_old_to_be_guarded_is_replaced(choose, text):
    assert "huggingface-hub==0.12.1" in choose(text, "import transformers")[0]
