"""Rank files and zero_to_fp32 keep what is optimized or frozen, and at stage 1 only the former."""

import pytest
import torch

from pytest_zero3 import assert_same_weights
from pytest_zero3.cli import main
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE, entries

SCRIPT = """
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
net = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 3))
net[0].requires_grad_({})
config = {{"train_micro_batch_size_per_gpu": 1, "zero_optimization": {{"stage": 3}}}}
optimizer = torch.optim.AdamW(net[1].parameters())
step(engine := deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0])
engine.save_checkpoint("ranks")
with GatheredParameters(list(net.parameters())):
    if RANK == 0:
        torch.save({{k: v.clone() for k, v in net.state_dict().items()}}, "live.pt")
        convert("ranks", "export")
"""
UNOPTIMIZED = "export-lacks-unoptimized-weights"


@pytest.mark.parametrize(
    ("stage", "takes_gradient", "bugs"),
    [
        (1, False, ["export-lacks-frozen-weights"]),
        (2, True, [UNOPTIMIZED]),
        (3, True, ["rank-files-lack-unoptimized-weights", UNOPTIMIZED]),
        pytest.param(2, False, [], marks=nightly),
        (3, False, []),
    ],
)
def test_a_part_that_the_optimizer_lacks(tmp_path, stage, takes_gradient, bugs):
    args = "--tiny", "--narrow=0", f"--zero-stage={stage}", "train.py"
    status, text = run(tmp_path, *args, script=ENGINE + SCRIPT.format(takes_gradient))
    assert (status, text.count("known bug [")) == (int(bool(bugs)), len(bugs))
    assert all(f"known bug [{each}]" in text for each in bugs)
    assert entries(text, "export/pytorch_model.bin")[0][0] == ("BROKEN" if bugs else "whole")
    if bugs and stage < 3:  # The records' advice.
        assert main(["rescue", str(tmp_path / "ranks"), "--output", str(tmp_path / "whole")]) == 0
        assert_same_weights(tmp_path / "whole", torch.load(tmp_path / "live.pt"))


CALLS = {
    "function": 'convert("ranks", "export", exclude_frozen_parameters=True)',
    "program": 'subprocess.run([sys.executable, "ranks/zero_to_fp32.py", "ranks", "export", '
    '"--exclude_frozen_parameters"], check=True)',
}


@nightly
@pytest.mark.parametrize("call", CALLS)
def test_an_export_may_be_told_to_leave_out_what_is_frozen(tmp_path, call):
    script = SCRIPT.format(False).replace('convert("ranks", "export")', CALLS[call])
    args = "--tiny", "--narrow=0", "train.py"
    status, text = run(tmp_path, *args, script=f"import subprocess, sys{ENGINE}{script}")
    assert (status, "whole  export/pytorch_model.bin (2 tensors)" in text) == (0, True)


LIGHTNING = """
import lightning, torch
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (torch.nn.Linear(9, 9) for _ in range(3))
        {}
    def training_step(self, batch, _):
        return self.last(self.middle(self.first(batch))).square().sum()
    def configure_optimizers(self):
        return torch.optim.AdamW(p for p in self.parameters() if p.requires_grad)
trainer = lightning.Trainer(strategy="deepspeed_stage_{}", max_epochs=1, logger=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 9)))
trainer.save_checkpoint("ranks")
if trainer.is_global_zero:
    convert_zero_checkpoint_to_fp32_state_dict("ranks", "converted.ckpt")
"""


@nightly
@pytest.mark.parametrize(("stage", "state"), [(1, "BROKEN"), (2, "whole")])
def test_an_export_under_a_name_of_its_own_is_no_part(tmp_path, stage, state):
    script = LIGHTNING.format("self.first.requires_grad_(False)", stage)
    _, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert entries(text, "converted.ckpt")[0][0] == state
    assert ("known bug [export-lacks-frozen-weights]" in text) == (state == "BROKEN")


@nightly
def test_a_wrappers_name_does_not_hide_a_lost_tie(tmp_path):
    script = f"""{ENGINE}
net = inner = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
net[1].weight = net[0].weight
net = torch.nn.Sequential()
net.add_module("_forward_module", inner)  # As Lightning 1.9 wraps it.
step(build(net, stage=2))
with GatheredParameters(list(net.parameters())):
    if RANK == 0:
        torch.save({{k: v.clone() for k, v in inner.named_parameters()}}, "mine.pt")
"""
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (status, "a tied weight's second name is missing" in text) == (1, True)


EARLIER = f"""{ENGINE}
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read
step(engine := build(torch.nn.Linear(9, 9), stage3_gather_16bit_weights_on_model_save=True))
engine.save_checkpoint("ranks")
engine.save_16bit_model("early")
step(engine)
if RANK == 0:
    torch.save({{key: FACTOR * each for key, each in READ.items()}}, "model.pt")
"""


@nightly
@pytest.mark.parametrize("read", ["read('ranks')", "torch.load('early/pytorch_model.bin')"])
@pytest.mark.parametrize(("factor", "status"), [("1", 0), ("2", 1)])
def test_a_script_may_write_what_it_read_from_an_earlier_save(tmp_path, read, factor, status):
    script = EARLIER.replace("FACTOR", factor).replace("READ", read)
    assert run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)[0] == status
