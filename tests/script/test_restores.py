"""Weights that a script sets after its engine was built must last, and a restore must restore."""

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_other_stacks import on
from tests.script.worlds import ENGINE

IN_BF16 = ENGINE.replace("config = {", 'config = {"bf16": {"enabled": True}, ')
UNDONE = "weights that were set after the engine was built are undone by its next step"
#: It ends by printing whether the new bias has lasted, which no code of ours decides.
SETTING = """
net = torch.nn.Linear(9, 9)
net.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
def set_bias():
    with GatheredParameters(net.bias, modifier_rank=0):
        net.bias.data.fill_(7)
{}
step(engine)
engine.save_checkpoint("out")
with GatheredParameters(net.bias):
    print("lasted:", bool(net.bias.min() > 6))
"""
ALSO_MASTER = "engine.optimizer.refresh_fp32_params()"
RESTORING = """
net = torch.nn.Linear(9, 9)
torch.nn.init.constant_(net.bias, 7)
step(engine := build(net))
engine.save_checkpoint("out")
engine = build(net := torch.nn.Linear(9, 9))
engine.load_checkpoint("out", {})
step(engine)
with GatheredParameters(net.bias):
    print("lasted:", bool(net.bias.min() > 6))
"""


@pytest.mark.parametrize(
    ("lines", "lasts"),
    [
        ("engine = build(net); set_bias()", False),
        pytest.param("step(engine := build(net)); set_bias()", False, marks=nightly),
        pytest.param("set_bias(); engine = build(net)", True, marks=nightly),
        (f"engine = build(net); set_bias(); {ALSO_MASTER}", True),
    ],
    ids=["after-building", "between-steps", "fix-before-building", "fix-also-the-master"],
)
def test_a_weight_that_the_next_step_undoes_is_a_fault(tmp_path, lines, lasts):
    args = "--tiny", "--narrow=0", "--zero-stage=2,3", "train.py"
    status, text = run(tmp_path, *args, script=IN_BF16 + SETTING.format(lines))
    assert text.count(f"lasted: {lasts}") == 2
    assert (status, text.count(UNDONE)) == ((0, 0) if lasts else (1, 2))
    assert lasts or "keys:  bias\n" in text


@pytest.mark.parametrize(
    ("lines", "lasts"),
    [("set_bias(); engine = build(net)", True), ("engine = build(net); set_bias()", False)],
)
def test_round_robin_gradients_change_nothing_in_that(tmp_path, lines, lasts):
    """They reorder the parameters in the optimizer's copy, once there are three or more."""
    script = IN_BF16.replace('"stage":', '"round_robin_gradients": True, "stage":') + SETTING
    more = "net.extra = torch.nn.Parameter(torch.ones(3))\n"
    script = script.replace("def set_bias", more + "def set_bias").replace("{}\n", lines + "\n")
    assert "round_robin" in script
    args = "--tiny", "--narrow=0", "--zero-stage=2", "train.py"
    status, text = run(tmp_path, *args, script=script)
    assert f"lasted: {lasts}" in text
    assert (status, UNDONE in text, "keys:  bias\n" in text) == (int(not lasts), *[not lasts] * 2)


def test_a_whole_restore_is_listed(tmp_path):
    args = "--tiny", "--zero-stage=2,3", "train.py"
    status, text = run(tmp_path, *args, script=ENGINE + RESTORING.format(""))
    assert (status, text.count("whole  out/global_step1, as restored (2 tensors)")) == (0, 2)


@nightly
@pytest.mark.parametrize(
    ("version", "stage", "option", "symptom"),
    [
        ("0.16.4", 2, "load_module_only=True", None),
        ("0.16.4", 3, "load_module_only=True", "known bug [module-only-restores-nothing]"),
        ("0.16.4", 3, "load_optimizer_states=False", None),
        ("0.12.6", 3, "load_module_only=True", None),
    ],
)
def test_the_verdict_on_a_restore_is_what_became_of_the_weights(
    tmp_path, version, stage, option, symptom
):
    script, args = ENGINE + RESTORING.format(option), [f"--zero-stage={stage}"]
    status, text = on(tmp_path, f"deepspeed {version}", script, *args)
    assert (status, f"lasted: {not symptom}" in text) == (int(bool(symptom)), True)
    assert not symptom or symptom in text


@nightly
@pytest.mark.parametrize(
    ("version", "latest", "lasts"),
    [("0.16.4", "later", False), ("0.16.4", "earlier", True), ("0.19.9", "later", True)],
)
def test_weights_that_come_from_another_tag(tmp_path, version, latest, lasts):
    saves = f"""engine.save_checkpoint("out", "earlier")
build(torch.nn.Linear(9, 9)).save_checkpoint("out", "later")
if torch.distributed.get_rank() == 0:
    print("{latest}", file=open("out/latest", "w"))
torch.distributed.barrier()"""
    script = RESTORING.replace('engine.save_checkpoint("out")', saves)
    script = ENGINE + script.format('"earlier", load_optimizer_states=False')
    status, text = on(tmp_path, f"deepspeed {version}", script, "--zero-stage=3")
    assert (status, f"lasted: {lasts}" in text) == (int(not lasts), True)
    assert ("known bug [weights-come-from-the-latest-tag]" in text) != lasts


@nightly
def test_a_checkpoint_that_is_not_found_is_mentioned(tmp_path):
    script = ENGINE + RESTORING.format("").replace('load_checkpoint("out"', 'load_checkpoint("far"')
    _, text = run(tmp_path, "--tiny", "--zero-stage=3", "train.py", script=script)
    assert "load_checkpoint found nothing in far, and restored nothing" in text


@nightly
@pytest.mark.parametrize("stage", [2, 3])
def test_a_weight_that_is_set_through_its_fp32_copy_lasts(tmp_path, stage):
    lines = "engine = build(net)\nsetter(net.bias, torch.full([9], 7.0))"
    first = "from deepspeed.utils import safe_set_full_fp32_param as setter\n"
    script = f"{IN_BF16}{first}{SETTING.format(lines)}"
    args = f"--zero-stage={stage}", "--zero-world-size=3"  # They divide the bias.
    status, text = run(tmp_path, "--tiny", *args, "train.py", script=script)
    assert (status, "lasted: True" in text) == (0, True)
