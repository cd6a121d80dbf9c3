"""A tiny run goes on after an evaluation, a save or an epoch, where the real run would."""

import re

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_other_stacks import on
from tests.script.test_resuming import tiny

TELLING = """
class Tell(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        print("did save", state.global_step)
    def on_evaluate(self, args, state, control, **_):
        print("did evaluate", state.global_step)
class Trainer(transformers.Trainer):
    def __init__(self, *args, callbacks, train_dataset):
        rows = dict(train_dataset=train_dataset, eval_dataset=train_dataset)
        super().__init__(*args, callbacks=[Tell()], **rows)
transformers.Trainer = Trainer
"""
BY_STEPS = "eval_strategy='steps', eval_steps=100, load_best_model_at_end=True"
BY_EPOCH = "save_strategy='epoch', eval_strategy='epoch'"
LIGHTNING = """
import lightning as L, torch
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 2)
    def training_step(self, batch):
        print("in epoch", self.current_epoch)
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
saver = L.pytorch.callbacks.ModelCheckpoint("out", save_last=True, every_n_epochs=5)
trainer = L.Trainer(strategy="deepspeed_stage_2", max_epochs={}, callbacks=[saver], logger=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(64, 32)), {})
"""


@pytest.mark.parametrize(
    ("arguments", "before_last"),
    [
        (
            BY_STEPS,
            ["evaluate", "save"],
        ),
        pytest.param(BY_EPOCH, ["evaluate", "save"], marks=nightly),
        pytest.param(f"{BY_EPOCH}, num_train_epochs=1", [], marks=nightly),
        pytest.param("max_steps=100", [], marks=nightly),
    ],
    ids=["by-steps", "by-epochs", "one-epoch", "ends-before-a-save"],
)
def test_trainer_pauses_before_its_last_step(tmp_path, arguments, before_last):
    status, text = tiny(tmp_path, arguments, TELLING, "")
    assert (status, re.findall(r"did (\w+) 2", text)) == (0, before_last)
    assert "did save 3" in text


@nightly
@pytest.mark.parametrize(
    ("most", "resume", "epochs"), [(1, "", "000"), (9, "", "012"), (2, "ckpt_path='far'", "001122")]
)
def test_lightning_has_as_many_epochs_as_it_may(tmp_path, most, resume, epochs):
    status, text = run(tmp_path, "--tiny", "train.py", script=LIGHTNING.format(most, resume))
    assert (status, "".join(re.findall(r"in epoch (\d)", text))) == (0, epochs)


@nightly
def test_a_bug_of_lightnings_second_save(tmp_path):
    status, text = on(tmp_path, "lightning 2.1.0", LIGHTNING.format(9, ""), "--zero-stage=2")
    # Stage 0 writes folders too, so that is no verdict on ZeRO.
    assert (status, "IsADirectoryError" in text) == (2, True)
