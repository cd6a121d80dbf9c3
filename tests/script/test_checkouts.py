"""Commands from a checkout of LLaMA-Factory run without that checkout."""

import json
import shutil
from importlib.util import find_spec

import pytest

from pytest_zero3 import Zero3Error, libraries
from pytest_zero3.script import invocation, listed
from pytest_zero3.script.needs import Needs
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_stand_ins import CONFIG
from tests.script.worlds import ENGINE, entries


@pytest.mark.parametrize(
    ("line", "package"),
    [
        ("deepspeed --num_gpus 2 src/train_bash.py --stage sft", "llmtuner"),
        ("python ../../src/train_bash.py --stage rm", "llmtuner"),
        ("torchrun src/train.py --stage sft --template qwen", "llamafactory"),
        ("accelerate launch src/train.py sft.yaml", "llamafactory"),
        ("torchrun /home/a/src/llamafactory/launcher.py absent.yaml", "llamafactory"),
    ],
)
def test_a_missing_entry_script_is_that_of_the_release(tmp_path, line, package):
    (tmp_path / "sft.yaml").write_text("stage: sft\nfinetuning_type: lora")
    posted = invocation.parse([line], tmp_path)
    assert package in Needs.of(posted, tmp_path).named
    assert "is not here, so LLaMA-Factory's release is run" in posted.notes[0]


def test_another_projects_script_is_missing(tmp_path):
    with pytest.raises(Zero3Error, match=r"src/train\.py: no such file"):
        invocation.parse(["python src/train.py --stage 2"], tmp_path)


def test_a_checkout_that_is_here_runs_itself(tmp_path):
    (tmp_path / "src/llmtuner").mkdir(parents=True)
    (tmp_path / "src/llmtuner/__init__.py").touch()
    (tmp_path / "src/train_bash.py").write_text("import llmtuner")
    posted = invocation.parse(["python src/train_bash.py"], tmp_path)
    assert (posted.words, Needs.of(posted, tmp_path).named) == (("src/train_bash.py",), set())


LINE = (
    "HF_HUB_OFFLINE=1 deepspeed --num_gpus 2 src/{} --stage {} --do_train --template default "
    "--model_name_or_path acme/llama-7b --dataset mine,theirs --finetuning_type lora "
    "--lora_target q_proj,v_proj --output_dir out --deepspeed ds.json --bf16"
)


@nightly
@pytest.mark.parametrize(
    ("day", "script", "stage"),
    [
        ("2023-09-20", "train_bash.py", "sft"),
        ("2023-12-05", "train_bash.py", "pt"),
        ("2024-01-15", "train_bash.py", "sft"),
        ("2024-02-10", "train_bash.py", "dpo"),
        ("2024-04-25", "train_bash.py", "sft"),
        ("2024-09-15", "train.py", "sft"),
    ],
)
def test_a_fine_tune_on_the_release_of_its_day(tmp_path, day, script, stage):
    (tmp_path / "report.txt").write_text(f"date: {day}")
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))
    (tmp_path / "data").mkdir()
    if is_here := stage == "sft":
        own = {"file_name": "mine.json", "columns": {"prompt": "q", "response": "a"}}
        (tmp_path / "data/dataset_info.json").write_text(json.dumps({"mine": own}))
        (tmp_path / "data/mine.json").write_text(json.dumps([{"q": "Hi", "a": "Ho", "input": ""}]))
    args = "--tiny", "--narrow=0", "--versions=report.txt", "--zero-stage=2"
    status, text = run(tmp_path, *args, LINE.format(script, stage))
    assert (status, entries(text, "adapter_model")[0][0]) == (0, "whole")
    assert ("for the data theirs" in text, "for the data mine" in text) == (True, not is_here)


@nightly
def test_the_first_releases_save_placeholders_of_a_full_fine_tune(tmp_path):
    (tmp_path / "report.txt").write_text("date: 2023-07-26")
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG | {"fp16": {"enabled": "auto"}}))
    line = LINE.format("train_bash.py", "sft").replace("--template default", "")
    line = line.replace("type lora", "type full").replace("--bf16", "--fp16")
    status, text = run(tmp_path, "--tiny", "--narrow=0", "--versions=report.txt", line)
    assert (status, entries(text, "pytorch_model.bin")[0][0]) == (1, "BROKEN")
    assert "[empty-tensors]" in text


EARLY_AXOLOTL = """
class Settings(dict):
    __getattr__ = __getitem__ = dict.get

def is_torch_bf16_gpu_available():
    return False

def validate_config(settings):
    print("type:", settings.datasets[0].type)
"""


@nightly
def test_a_checkout_from_before_the_frameworks_first_release(tmp_path):
    (tmp_path / "axolotl/utils").mkdir(parents=True)
    (tmp_path / "axolotl/__init__.py").touch()
    (tmp_path / "axolotl/utils/config.py").write_text(EARLY_AXOLOTL)
    (tmp_path / "versions.txt").write_text("date: 2023-10-09\ndeepspeed 0.11.1")
    script = f"""{ENGINE}
from axolotl.utils.config import Settings, validate_config
validate_config(Settings(datasets=[Settings(path="acme/rows", type="alpaca")]))
build(torch.nn.Linear(9, 9)).save_checkpoint("out")
"""
    status, text = run(tmp_path, "--tiny", "--versions=versions.txt", "train.py", script=script)
    assert (status, "type: alpaca" in text) == (0, True)


def test_the_imports_of_a_module_under_src_are_needed(tmp_path):
    (tmp_path / "src/acme").mkdir(parents=True)
    (tmp_path / "src/acme/train.py").write_text("import peft, fire")
    needs = Needs.of(invocation.parse(["accelerate launch -m acme.train"], tmp_path), tmp_path)
    assert ("peft" in needs.modules, "fire" in needs.named) == (True, True)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("pyproject.toml", '[project]\nname = "Acme_Lab"\nversion = "1.2"', {"acme-lab": "1.2"}),
        ("pyproject.toml", "[tool.ruff]", {}),
        ("pyproject.toml", '[project]\nname = "../acme"', {}),
        ("setup.py", 'setuptools.setup(name="acme", version=find())', {"acme": "0"}),
        ("setup.py", "print 1", {}),
    ],
)
def test_what_a_project_is_called(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert listed.projects(tmp_path) == expected


@nightly
def test_a_checkout_knows_its_own_version(tmp_path):
    (tmp_path / "setup.py").write_text('setup(name="acme-lab", version="1.2")')
    script = "from importlib.metadata import version\nprint('it is', version('acme_lab'))"
    assert "[rank 0] it is 1.2\n" in run(tmp_path, "--zero-stage=3", "train.py", script=script)[1]


@nightly
def test_a_librarys_checkout_is_tried_where_its_release_shows_nothing(tmp_path):
    shutil.copytree(find_spec("peft").submodule_search_locations[0], tmp_path / "src/peft")
    with (tmp_path / "src/peft/__init__.py").open("a") as file:
        file.write("IS_UNRELEASED = True")
    declared = f"[project]\nname = 'peft'\nversion = '{libraries.version('peft')}'"
    (tmp_path / "pyproject.toml").write_text(declared)
    script = f"""{ENGINE}
import peft
step(engine := build(torch.nn.Linear(9, 9), stage3_param_persistence_threshold=0))
engine.save_checkpoint("ranks")
if hasattr(peft, "IS_UNRELEASED"):
    torch.save(engine.module.state_dict(), "model.pt")
"""
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (status, "BROKEN model.pt" in text) == (1, True)
    assert not (tmp_path / "build").exists()


@nightly
def test_a_project_gets_the_older_release_that_it_was_written_for(tmp_path):
    (tmp_path / "requirements.txt").write_text("datasets>=2.19.2")
    (tmp_path / "versions.txt").write_text("date: 2024-12-01")
    script = f"""{ENGINE}
from datasets import list_datasets
step(engine := build(torch.nn.Linear(9, 9)))
engine.save_checkpoint("ranks")
"""
    args = "--tiny", "--narrow=0", "--versions=versions.txt", "train.py"
    status, text = run(tmp_path, *args, script=script)
    assert (status, "cannot import name 'list_datasets'" in text) == (0, True)
