"""A fault of no known cause is narrowed down to the release and the settings that it needs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_zero3.script.ending import Failure
from pytest_zero3.script.narrowing.search import Answer, enough, first_good, needed
from pytest_zero3.script.narrowing.trials import is_same_error
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE

LETTERS = {"s": Answer.SAME, "g": Answer.GONE, "?": Answer.UNKNOWN}


@pytest.mark.parametrize(
    ("history", "good", "most_trials"),
    [
        ("ssssssss", None, 1),
        ("sssggggg", "3", 4),
        ("gggggggg", "0", 4),
        ("sg??????", "1", 4),
        ("ss??????", None, 4),
        ("s???gggg", "4", 5),
        ("sgg?gggg", "1", 5),
        ("sg" + "?" * 60, "1", 4),
        ("sss" + "g" * 60, "3", 4),
        ("s" * 40 + "g" * 20, "40", 9),
        ("", None, 0),
    ],
)
def test_the_first_good_release(history, good, most_trials):
    tried = []

    def trial(release):
        tried.append(release)
        return LETTERS[history[int(release)]]

    assert first_good([str(each) for each in range(len(history))], trial) == good
    assert len(tried) <= most_trials


@given(st.sets(st.sampled_from("abcdefghi")), st.sets(st.sampled_from("abcdefghi")))
def test_every_needed_setting_is_found_and_no_other(causes, essential):
    def without(names):
        if essential.intersection(names):
            return Answer.UNKNOWN
        return Answer.GONE if causes.intersection(names) else Answer.SAME

    assert set(needed("abcdefghi", without)) == causes - essential


@given(st.sets(st.sampled_from("abcdefghi"), min_size=1))
def test_just_the_changes_that_mend_it_are_found(mending):
    found = enough("abcdefghi", lambda names: LETTERS["g" if mending <= set(names) else "s"], 4)
    assert found == sorted(mending) or min(len(found), len(mending)) > 4


def test_a_group_whose_members_each_suffice_for_the_fault_names_none():
    assert not list(needed("ab", lambda names: LETTERS["g" if len(names) == 2 else "s"]))


REDUCED = "The parameter {} has already been reduced. Gradient computed twice for this partition."


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (REDUCED.format(33), REDUCED.format("model.layers.1.fc2.bias"), True),
        (
            REDUCED.format(33),
            "The parameter 33 is not in the state that it must be in.",
            False,
        ),
        (
            "'Engine' object has no attribute 'group'",
            "'Engine' object has no attribute 'hook'",
            False,
        ),
    ],
)
def test_a_later_release_may_reword_an_error(first, second, is_same):
    failures = (Failure("AssertionError", each, "", 1, None) for each in (first, second))
    assert is_same_error(*failures) is is_same


#: It fails inside DeepSpeed's step, as a bug of the library would, if `fails` says so.
FAILING = f"""{ENGINE}
import argparse, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--fancy", action="store_true")
parser.add_argument("--plain", action="store_true")
args = parser.parse_args()
engine = build(torch.nn.Linear(9, 9), overlap_comm=False, reduce_scatter=False)
assert not os.path.exists("out/global_step0")
engine.save_checkpoint("out")
pathlib.Path(f"note{{RANK}}").write_text(str(args))
if {{fails}}:
    engine.optimizer.loss_scaler = None
step(engine)
"""


def failing(condition):
    return FAILING.replace("{fails}", condition)


@nightly
def test_an_option_and_a_key_are_named_and_the_first_runs_files_stay(tmp_path):
    script = failing("args.fancy and not engine.zero_reduce_scatter()")
    words = "--tiny", "--report=report.md", "train.py", "--fancy", "--plain"
    status, text = run(tmp_path, *words, script=script)
    found = text.partition("narrowed down")[2]
    assert "it needs fancy=True in the arguments" in found
    assert "it needs reduce_scatter=False in the DeepSpeed config" in found
    assert "fix:   leave out fancy, or leave out reduce_scatter\n" in found
    assert (status, text.endswith("fault: the script crashed\n")) == (1, True)
    assert "leave out fancy" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "note0").read_text() == "Namespace(fancy=True, plain=True)"
    left = {each.name for each in tmp_path.iterdir()}
    assert left == {"train.py", "report.md", "note0", "note1", "out"}
    assert run(tmp_path / "out", "--tiny", "../train.py", "--plain")[0] == 0


@nightly
@pytest.mark.parametrize(("least", "heading"), [(2, "runs on 2 ranks:"), (3, "more runs:")])
def test_trials_take_two_ranks_where_those_show_the_fault(tmp_path, least, heading):
    script = failing(f"args.fancy and engine.world_size >= {least}")
    _, text = run(tmp_path, "--tiny", "--zero-world-size=3", "train.py", "--fancy", script=script)
    assert (heading in text, "fix:   leave out fancy\n" in text) == (True, True)


@nightly
def test_an_error_of_a_file_is_the_same_fault_whichever_file_it_meets(tmp_path):
    script = failing("False") + (
        "import secrets\n"
        "name = secrets.token_hex().translate(str.maketrans('0123456789', 'ghijklmnop'))\n"
        "deepspeed.runtime.config.DeepSpeedConfigWriter().load_config(name if args.fancy else OK)"
    ).replace("OK", "'ok.json'")
    (tmp_path / "ok.json").write_text("{}")
    _, text = run(tmp_path, "--tiny", "train.py", "--fancy", script=script)
    assert "it needs fancy=True" in text


@nightly
def test_a_fault_that_does_not_come_again_blames_no_setting(tmp_path):
    (count := tmp_path / "runs.log").touch()
    script = failing("os.path.getsize('runs.log') <= 2").replace(
        "engine = build", "print(end='x', file=open('runs.log', 'a'), flush=True)\nengine = build"
    )
    status, text = run(tmp_path, "--tiny", "train.py", "--fancy", script=script)
    assert (status, "may be a race" in text, "leave out" in text) == (1, True, False)
    assert count.read_text() == "xx" * 3


@nightly
@pytest.mark.parametrize(
    ("seconds", "said"),
    [(0, None), (1, "The time ran out"), (300, "It stays without fancy, overlap_comm")],
)
def test_the_time_limit(tmp_path, seconds, said):
    script = failing("args.fancy" if seconds == 1 else "True")
    _, text = run(tmp_path, "--tiny", f"--narrow={seconds}", "train.py", "--fancy", script=script)
    assert said in text if said else "narrowed" not in text


@nightly
def test_the_settings_of_trainer_lora_and_a_yaml_are_tried(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    script = """
        import dataclasses, deepspeed, peft, torch, transformers as hf
        @dataclasses.dataclass
        class Own:
            mode: str = "usual"
        [own] = hf.HfArgumentParser(Own).parse_dict({"mode": "odd"})
        arguments = hf.TrainingArguments("out", deepspeed="ds.json", weight_decay=0.1)
        model = hf.LlamaForCausalLM.from_pretrained("acme/llama-7b", use_cache=False)
        lora = peft.LoraConfig(use_rslora=True)
        if own.mode == "odd" and arguments.weight_decay and lora.use_rslora:
            both = dict.fromkeys(["fp16", "bf16"], {"enabled": not model.config.use_cache})
            deepspeed.initialize(model=model, config={"train_batch_size": 2, **both})
    """
    _, text = run(tmp_path, "--tiny", "--narrow=900", "HF_HUB_OFFLINE=1", "train.py", script=script)
    assert "it needs mode='odd' in the arguments" in text
    assert "it needs weight_decay=0.1 in TrainingArguments" in text
    assert "it needs use_rslora=True in LoraConfig" in text
    assert "it needs use_cache=False in from_pretrained" in text


@nightly
def test_the_first_good_release_of_a_real_bug(tmp_path):
    (tmp_path / "versions.txt").write_text("deepspeed 0.18.9")
    script = f"""{ENGINE}
engine = build(torch.nn.Sequential(torch.nn.Linear(9, 9)))
engine.module.append(torch.nn.ReLU())
step(engine)
"""
    words = "--tiny", "--versions=versions.txt", "--checks-itself", "--narrow=900"
    _, text = run(tmp_path, *words, "train.py", script=script)
    assert "deepspeed 0.18.9 has this fault, and 0.19.1 is the first release without it" in text
    assert "It is gone from 0.19.0 with this change of 0.19.1:" in text
    assert run(tmp_path, *words, "--with=deepspeed==0.19.1", "train.py")[0] == 0


#: Its first measure does no harm. The second one does, far from where it is taken.
MEASURING = f"""{ENGINE}
engine = build(net := torch.nn.Linear(9, 9))
print(net.bias.size(0))
width = net.weight.shape[0]
step(engine)
engine.save_checkpoint("out")
assert width
"""


@nightly
def test_two_lines_that_each_take_a_wrong_size_are_both_named(tmp_path):
    script = MEASURING.replace("width = ", "height = net.weight.size(0)\nwidth = ")
    script = script.replace("assert width", "assert width and height")
    _, text = run(tmp_path, "--tiny", "--zero-world-size=1", "train.py", script=script)
    assert text.partition("narrowed down")[2].count("takes the size") == 2


@nightly
def test_the_line_that_takes_a_placeholders_size_is_named(tmp_path):
    status, text = run(tmp_path, "--tiny", "--zero-world-size=1", "train.py", script=MEASURING)
    line = MEASURING.splitlines().index("width = net.weight.shape[0]") + 1
    found = text.partition("narrowed down")[2]
    assert f"train.py:{line} takes the size of a placeholder in `width = net.weight" in found
    assert (status, found.count("takes the size")) == (1, 1)
    fixed = MEASURING.replace(".shape", ".ds_shape")
    assert run(tmp_path, "--tiny", "--zero-world-size=1", "train.py", script=fixed)[0] == 0


def test_a_run_that_is_not_tiny_tells_of_narrowing(tmp_path, capsys):
    script = f"{ENGINE}step(engine := build(torch.nn.Linear(9, 9)))\nengine.save_checkpoint(1)"
    assert run(tmp_path, "--zero-world-size=1", "train.py", script=script)[0] == 1
    assert "with --tiny, such a fault is narrowed down" in capsys.readouterr().out


@nightly
def test_a_librarys_line_that_takes_a_placeholders_size(tmp_path):
    (tmp_path / "versions.txt").write_text("peft 0.5.0")
    script = """
        import deepspeed, peft, transformers
        config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
        deepspeed.init_distributed()
        keep = transformers.deepspeed.HfDeepSpeedConfig(config)
        model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        peft.get_peft_model(model, prompt)
    """
    words = "--tiny", "--versions=versions.txt", "--narrow=90", "HF_HUB_OFFLINE=1"
    _, text = run(tmp_path, *words, "train.py", script=script)
    assert "cause: peft/peft_model.py:302 takes the size of a placeholder" in text


@nightly
def test_a_crash_in_setting_up_is_narrowed_down_though_another_lies_behind_it(tmp_path):
    script = f"""{ENGINE}
config = {{"train_batch_size": 2, "zero_optimization": {{"stage": 3, "overlap_comm": "often"}}}}
with deepspeed.zero.Init(config_dict_or_path=config):
    net = torch.nn.Linear(9, 9)
step(build(net))
raise ValueError("another")
"""
    status, text = run(tmp_path, "--tiny", "train.py", script=script)
    assert (status, "it needs overlap_comm='often' in the DeepSpeed config" in text) == (2, True)


@nightly
@pytest.mark.parametrize(("later", "is_gone"), [("step(None)", True), ("save(None)", False)])
def test_a_crash_in_a_save_is_gone_from_a_run_that_fails_outside_any(tmp_path, later, is_gone):
    script = f"""{ENGINE}
step(engine := build(torch.nn.Linear(9, 9), overlap_comm=False))
(save := engine.save_checkpoint)("out")
if "overlap_comm" in engine.config["zero_optimization"]:
    save("more", client_state=1)
{later}
"""
    _, text = run(tmp_path, "--tiny", "train.py", script=script)
    assert ("it needs overlap_comm=False" in text) == is_gone
    assert is_gone or "No change gave an answer" in text


@nightly
def test_a_librarys_crash_at_every_stage_is_narrowed_down(tmp_path):
    script = f"""{ENGINE}
import peft
step(build(torch.nn.Linear(9, 9)))
lora = peft.LoraConfig(target_modules=["0"], init_lora_weights="odd")
peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(9, 9)), lora)
"""
    status, text = run(tmp_path, "--tiny", "train.py", script=script)
    assert (status, "also crashes without ZeRO" in text) == (2, True)
    assert "it needs init_lora_weights='odd'" in text


@nightly
def test_a_later_release_gets_the_libraries_that_it_needs_and_does_not_declare(tmp_path):
    (tmp_path / "report.txt").write_text("peft 0.4.0, transformers 4.28.1, accelerate 0.18.0")
    script = """
import peft, transformers
arguments = transformers.TrainingArguments("out", deepspeed={"zero_optimization": {"stage": 3}})
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
"""
    args = "--tiny", "--versions=report.txt", "--zero-stage=3", "HF_HUB_OFFLINE=1", "train.py"
    _, text = run(tmp_path, *args, script=script)
    # peft 0.5.0 imports a name that accelerate 0.18 lacks, so alone it gives no answer.
    assert "0.6.0 is the first release without it" in text


@nightly
def test_a_function_that_the_mended_one_calls_in_a_new_way_is_taken_too(tmp_path):
    (tmp_path / "versions.txt").write_text("peft 0.10.0")
    script = f"""{ENGINE}
import peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
from transformers.integrations import HfDeepSpeedConfig
kept = HfDeepSpeedConfig(dict(zero_optimization=dict(stage=3)))
adapter = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], total_step=9)
engine = build(peft.get_peft_model(model, adapter), stage3_param_persistence_threshold=0)
engine(input_ids=(ids := torch.arange(4, 9)[None]), labels=ids)
"""
    words = "--tiny", "--versions=versions.txt", "--checks-itself", "--narrow=900", "train.py"
    _, text = run(tmp_path, *words, script=script, HF_HUB_OFFLINE="1")
    assert "it lies in AdaLoraModel.forward and gather_params_ctx" in text


@nightly
def test_a_crash_that_no_release_mends_is_traced_to_the_one_that_brought_it(tmp_path):
    (tmp_path / "versions.txt").write_text("lightning 2.2.0")
    script = """
        import lightning, torch
        from lightning.pytorch.demos.boring_classes import BoringModel
        loader = torch.utils.data.DataLoader(torch.randn(8, 2, 32), batch_size=None)
        lightning.Trainer(strategy="deepspeed_stage_2").fit(BoringModel(), loader)
    """
    words = "--tiny", "--versions=versions.txt", "--narrow=900", "train.py"
    _, text = run(tmp_path, *words, script=script)
    assert "is the last release without it" in text
    assert "it lies in DeepSpeedStrategy._auto_select_batch_size" in text


@nightly
@pytest.mark.parametrize("is_posted", [True, False])
def test_a_scripts_own_crash_is_narrowed_down_if_it_is_the_reports(tmp_path, is_posted):
    posted = "Traceback (most recent call last):\nAssertionError: the keys do not match"
    (tmp_path / "report.txt").write_text(posted if is_posted else "")
    script = f"""{ENGINE}
import transformers
build(model := transformers.AutoModelForCausalLM.from_pretrained("acme/Llama-3.2-1B"))
assert len([*model.parameters()]) == len(model.state_dict()), "the keys do not match"
"""
    words = "--tiny", "--versions=report.txt", "train.py"
    _, text = run(tmp_path, *words, script=script, HF_HUB_OFFLINE="1")
    assert ("it needs tie_word_embeddings=True in the model's config" in text) == is_posted


@nightly
def test_a_library_that_imports_what_a_later_release_dropped_is_raised_with_it(tmp_path):
    (tmp_path / "report.txt").write_text("transformers 4.38.2, trl 0.7.11, deepspeed 0.13.4")
    script = """
import torch, transformers, trl
config = {"train_batch_size": "auto", "zero_optimization": {"stage": 2}}
steps = dict(max_steps=1, logging_steps=1, save_steps=1)
arguments = transformers.TrainingArguments("out", deepspeed=config, **steps)
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 8
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""
    args = "--tiny", "--versions=report.txt", "--narrow=900", "HF_HUB_OFFLINE=1", "train.py"
    _, text = run(tmp_path, *args, script=script)
    assert "transformers 4.38.2 has this fault, and 4.39.0 is the first release without it" in text


WRONG_LOAD = """
import argparse, transformers
from transformers import modeling_utils
parser = argparse.ArgumentParser()
parser.add_argument("--fancy", action="store_true")
arguments = transformers.TrainingArguments("out")
if parser.parse_args().fancy:
    load = modeling_utils._load_state_dict_into_zero3_model
    def skip_the_first(model, state, *args):
        return load(model, dict([*state.items()][1:]), *args)
    modeling_utils._load_state_dict_into_zero3_model = skip_the_first
transformers.AutoModelForCausalLM.from_pretrained("acme/llama-1b")
raise ValueError("with or without ZeRO")
"""


@nightly
def test_a_wrong_load_is_narrowed_down_though_every_run_fails_later(tmp_path):
    words = "--tiny", "--zero-stage=3", "HF_HUB_OFFLINE=1", "train.py", "--fancy"
    status, text = run(tmp_path, *words, script=WRONG_LOAD)
    assert (status, "fix:   leave out fancy\n" in text) == (1, True)


@nightly
def test_a_crash_on_a_part_that_a_stand_in_lacks_is_not_narrowed_down(tmp_path):
    script = f"""{ENGINE}
import framework, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("acme/Llama-with-a-resampler")
build(model, overlap_comm=True)  # A setting that could be left out
framework.prepare(model)
"""
    (library := tmp_path / "site-packages").mkdir()
    (library / "framework.py").write_text("def prepare(model):\n    model.resampler.float()")
    words = "--tiny", "HF_HUB_OFFLINE=1", f"PYTHONPATH={library}", "train.py"
    status, text = run(tmp_path, *words, script=script)
    assert (status, "narrowed down" in text) == (2, False)
    assert text.endswith("also crashes without ZeRO, and may need the model's own code\n")
