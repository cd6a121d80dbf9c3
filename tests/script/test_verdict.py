from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_zero3.output.status import Status
from pytest_zero3.script.diagnosis import _what_to_add, after_control, needs_control
from pytest_zero3.script.ending import COULD_NOT_RUN, Failure
from pytest_zero3.script.gradients import Gradients
from pytest_zero3.script.loaded import LoadedWeights
from pytest_zero3.script.saved import SavedWeights
from pytest_zero3.script.verdict import Evidence, decide
from pytest_zero3.weights.findings import finding


def saved(*codes):
    return [SavedWeights(Path("a.bin"), None, 1, tuple(map(finding, codes)))]


def loaded(*codes):
    return [LoadedWeights("loaded", "a/b", None, 1, tuple(map(finding, codes)))]


EXCUSED = Failure("NameError", "", "", 1, COULD_NOT_RUN)
STOPPED = Failure("Zero3Error", "", "", 1, COULD_NOT_RUN, was_stopped=True)
ASSERTED = Failure("AssertionError", "", "", 1, None)


@pytest.mark.parametrize(
    ("evidence", "status", "words"),
    [
        (Evidence(None, [], loaded=loaded()), Status.SOUND, "loaded is whole"),
        (Evidence(None, [], loaded=loaded(), trained=True), Status.NO_VERDICT, "nothing was saved"),
        (Evidence(None, saved(), loaded=loaded("wrong-values")), Status.FAULT, "loaded wrongly"),
        (Evidence(None, saved(), gradients=Gradients(3, 2, (), True)), Status.SOUND, "all zero"),
        (Evidence(None, [], checks_itself=True), Status.SOUND, "own checks passed"),
        (Evidence(None, [], "never ran", checks_itself=True), Status.NO_VERDICT, "never ran"),
        (Evidence(None, saved("no-tensors"), checks_itself=True), Status.FAULT, "1 of 1"),
        (Evidence(ASSERTED, [], checks_itself=True), Status.FAULT, "own check failed"),
        (Evidence(EXCUSED, saved("empty-tensors")), Status.FAULT, "1 of 1"),
        (Evidence(EXCUSED, saved("damaged-file")), Status.NO_VERDICT, "could not be run"),
        (Evidence(STOPPED, saved("empty-tensors")), Status.NO_VERDICT, "could not be run"),
    ],
)
def test_verdict(evidence, status, words):
    verdict = decide(evidence)
    assert (verdict.status, verdict.error is None) == (status, status == Status.SOUND)
    assert words in verdict.summary


@pytest.mark.parametrize(
    ("file", "line", "is_needed"),
    [
        ("/venv/site-packages/accelerate/accelerator.py", "x = State().deepspeed_plugins", False),
        ("/venv/site-packages/accelerate/accelerator.py", "x = State().device", True),
        ("/work/train.py", "run(deepspeed_config)", True),
    ],
)
def test_stage_0_is_no_control_for_a_librarys_code_for_deepspeed(file, line, is_needed):
    stack = [[file, 1, "__init__", line], ["/venv/site-packages/other.py", 2, "check", "raise"]]
    assert needs_control(Failure("ValueError", "", "", 1, None, stack)) == is_needed


def test_a_lookup_of_an_attribute_does_not_hide_the_code_for_deepspeed():
    saver = ["/venv/site-packages/trainer.py", 1, "save_model", "self.deepspeed.config.get(x)"]
    lookups = [["/venv/site-packages/config.py", 2, "__getattribute__", "return super()"]] * 2
    assert not needs_control(Failure("AttributeError", "", "", 1, None, [saver, *lookups]))


@pytest.mark.parametrize(("file", "is_excused"), [("bf16_optimizer", False), ("engine", True)])
def test_a_16_bit_step_flattens_at_stage_0_too(file, is_excused):
    stack = [[f"/venv/site-packages/deepspeed/runtime/{file}.py", 1, "step", "self.inner.step()"]]
    failure = Failure("ValueError", "needs a matrix", "", 1, None, stack)
    assert bool(after_control(failure, failure).excuse) == is_excused


@pytest.mark.parametrize(("name", "fix"), [("flash_attn", "needs a GPU"), ("nltk", "--with NAME")])
def test_a_package_for_gpus_is_not_simply_to_be_added(name, fix):
    failure = Failure("ModuleNotFoundError", f"No module named '{name}'", "", 1, COULD_NOT_RUN)
    assert fix in next(_what_to_add(failure, "", SimpleNamespace(tiny=True)))


def test_a_set_in_another_order_is_the_same_error_at_stage_0():
    one, other = (
        Failure("ValueError", f"only {each}", "", 1, None) for each in ("{a, b}", "{b, a}")
    )
    assert after_control(one, other).excuse


def test_a_folder_that_the_script_lists_is_to_be_made():
    failure = Failure("FileNotFoundError", "No such file: './images'", "", 1, COULD_NOT_RUN)
    frames = "train.py main for name in os.listdir(config.images):"
    assert "a few sample files" in next(_what_to_add(failure, frames, SimpleNamespace(tiny=True)))
