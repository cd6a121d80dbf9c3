"""A save that a script's loop makes only after many steps is reached, or said to be unjudged."""

import pytest

from pytest_zero3.script import late_saves
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE, entries


@pytest.mark.parametrize(
    ("before", "test", "words", "steps"),
    [
        ("", "step == 10", "", [10]),
        ("", "(i + 1) % 200 == 0 and rank == 0", "", [200]),
        ("", "engine.global_steps > 5 and engine.global_steps % 50 == 0", "", [50]),
        ("EVERY = 30", "step % EVERY == 0", "", [30]),
        ("p.add_argument('-s', '--save-every', default=40)", "it % a.save_every == 0", "", [40]),
        ("save_every: int = 40", "it % a.save_every == 0", "--save_every=7", [7]),
        ("c = {'every': 60}", "n_steps % c['every'] == 0", "", [60]),
        ("c = dict(every=70)", "not batch_idx % c.every", "", [70]),
        ("", "step % unknown == 0", "", []),
        ("", "rank == 4", "", []),
        ("", "epoch % 5 == 0", "", []),
        ("(", "step == 10", "", []),
    ],
)
def test_the_step_of_a_save(tmp_path, before, test, words, steps):
    file = tmp_path / "train.py"
    file.write_text(f"{before}\nfor batch in loader:\n if {test}:\n  model.save_pretrained('out')")
    assert list(late_saves.in_file(file, words.split())) == [("train.py:4", n) for n in steps]


def test_a_picture_is_no_save(tmp_path):
    (file := tmp_path / "train.py").write_text("while True:\n if step == 9:\n  plt.savefig('a')")
    assert not list(late_saves.in_file(file, []))


LOOP = """
engine = build(net := torch.nn.Linear(9, 9))
for i, _ in enumerate(torch.utils.data.DataLoader(range(5000))):
    step(engine)
    if i == {}:
        {}
engine.save_checkpoint("last")
"""
UNGATHERED = "RANK or torch.save(net.state_dict(), 'late.pt')"


def test_a_broken_save_behind_the_step_limit_is_found(tmp_path):
    args = "--tiny", "--narrow=0", "--report=report.md", "train.py"
    status, text = run(tmp_path, *args, script=ENGINE + LOOP.format(20, UNGATHERED))
    assert (status, entries(text, "late.pt")[0][0]) == (1, "BROKEN")
    assert "--steps 21" in (tmp_path / "report.md").read_text()


EVERY = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--checkpointing_steps", default="9000")
parser.add_argument("--ckpt.save_steps", type=int, default=9000)
parser.add_argument("--eval_steps", type=int, default=-1)
every, other, never = vars(parser.parse_args()).values()
assert (every, other, never) == ("2", 2, -1)
"""


def test_an_option_for_a_late_save_is_lowered(tmp_path):
    script = ENGINE + EVERY + LOOP.format("int(every)", UNGATHERED)
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (status, entries(text, "late.pt")[0][0], text.count("versions:")) == (1, "BROKEN", 1)


@pytest.mark.parametrize(
    ("step", "args"), [(1000, []), pytest.param(20, ["--steps=4"], marks=nightly)]
)
def test_one_that_is_not_reached_is_named(tmp_path, step, args):
    status, text = run(
        tmp_path, "--tiny", *args, "train.py", script=ENGINE + LOOP.format(step, UNGATHERED)
    )
    assert f"so that save was not judged. It takes --steps {step + 1}." in text
    assert (status, text.count("versions:")) == (0, 1)


@nightly
def test_a_longer_run_that_is_only_slow_is_no_fault(tmp_path):
    script = ENGINE + LOOP.format(
        5, "__import__('time').sleep(999); engine.save_checkpoint('late')"
    )
    status, text = run(tmp_path, "--tiny", "--zero-timeout=45", "train.py", script=script)
    assert (status, "timed out after 45 s" in text) == (0, True)
    assert text.endswith("sound: all that was saved is whole\n")


@nightly
@pytest.mark.parametrize(
    ("pause", "status", "summary"),
    [("1", 2, "still training at the deadline"), ("999 * (number > 2)", 1, "the script hung")],
)
def test_a_deadline_is_a_hang_only_if_the_steps_have_stopped(tmp_path, pause, status, summary):
    script = f"""{ENGINE}
engine = build(torch.nn.Linear(9, 9))
for number in range(999):
    step(engine)
    __import__("time").sleep({pause})
"""
    found, text = run(tmp_path, "--zero-timeout=40", "train.py", script=script)
    assert (found, text.endswith(f"{summary}\n")) == (status, True)


COUNTS_ITS_ROWS = """
import datasets
engine = build(net := torch.nn.Linear(9, 9))
step(engine)
texts = datasets.load_dataset("acme/notes", split="train")
seen = [row for batch in torch.utils.data.DataLoader(texts, 8) for row in batch["text"]]
assert len(seen) == len(texts), f"{len(seen)} != {len(texts)}"
RANK or torch.save(net.state_dict(), "late.pt")
"""


@nightly
def test_a_script_that_counts_its_rows_gets_to_its_save(tmp_path):
    words = "--tiny", "--narrow=0", "HF_HUB_OFFLINE=1", "train.py"
    status, text = run(tmp_path, *words, script=ENGINE + COUNTS_ITS_ROWS)
    assert "24 != 2048" in text
    assert (status, entries(text, "late.pt")[0][0]) == (1, "BROKEN")
