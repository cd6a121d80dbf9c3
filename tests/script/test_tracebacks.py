"""A report's traceback tells the releases that it ran on, and whether a run's error is its own."""

import datetime
import re
import textwrap

import pytest

from pytest_zero3.script import tracebacks, traced
from pytest_zero3.script.advice.crashes import cause_of
from pytest_zero3.script.tracebacks import Frame, PostedError
from pytest_zero3.stacks.cache import Cache
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_other_stacks import on
from tests.script.worlds import ENGINE
from tests.stacks.packages import Index

SITE = "/opt/conda/lib/python3.10/site-packages"
CLEAN = f"""Traceback (most recent call last):
  File "/work/trl-study/train.py", line 9, in <module>
    trainer.train()
  File "{SITE}/trl/trainer.py", line 4, in save
    return self.model.gather(*args)
           ^^^^^^^^^^^^^^^^^^^^^^^^
AttributeError: 'Qwen2ForCausalLM' object has no attribute 'gather'
"""
OWN = Frame(f"{SITE}/trl/trainer.py", 4, "save", "return self.model.gather(*args)")
ERROR = PostedError("AttributeError", "'Qwen2ForCausalLM' object has no attribute 'gather'")
SAVE = "def save(self, *args):\n    self.wait()\n    return self.model.gather(*args)\n"
RELEASES = {
    "1.0": ("2025-01-01", SAVE),
    "1.1": ("2025-02-01", f"\n{SAVE}"),
    "1.2": ("2025-03-01", f"\n{SAVE}\nMORE = 1"),
    "1.3": ("2025-04-01", f"\n\n{SAVE}"),
    "1.4": ("2025-05-01", f"\n{SAVE}"),
}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        textwrap.indent(CLEAN, "[rank3]: "),
        textwrap.indent(CLEAN, "> > [default0]:"),
        textwrap.indent(CLEAN, "(Worker pid=41, ip=node) "),
        re.sub(r"(?m)^ +", "", CLEAN).replace("\n", "\n\n"),
        CLEAN.replace("in save\n", "in save"),
        CLEAN.replace("/", "\\"),
        re.sub(r'"(.*)"', r"“\1”", CLEAN),
        f"{CLEAN}torch.distributed.elastic.ChildFailedError:\n{CLEAN.replace('line 4', 'line 7')}",
        f"try:\n    go()\nexcept KeyError:\n    raise ValueError\n{CLEAN}",
    ],
)
def test_every_way_to_paste_it_reads_alike(text):
    assert tracebacks.first_traceback(text)[1:] == [OWN]
    assert tracebacks.errors(text) == [ERROR]


@pytest.mark.parametrize(
    "text",
    [
        f"│ {OWN.file}:4 in save      │\n│ ❱ 4 │   return self.mo │",
        f"{OWN.file}:4: in save\n    return self.model.gather(",
        f"File {OWN.file}:4, in Trainer.save(self, *args)\n      3     self.wait()",
    ],
    ids=["rich", "pytest", "ipython"],
)
def test_other_tools_tracebacks_give_their_places(text):
    assert tracebacks.first_traceback(text) == [OWN._replace(source="")]


@pytest.mark.parametrize(
    ("posted", "raised", "is_like"),
    [
        (str(ERROR), "AttributeError: 'LlamaForCausalLM' object has no attribute 'gather'", True),
        (str(ERROR), "AttributeError: 'Qwen2ForCausalLM' object has no attribute 'wait'", False),
        ("AttributeError: 'Net' has no x", "AttributeError: 'Net' object has no x", True),
        ("OSError: a (0) is not b (4096) in /x/y", "OSError: a (0) is not b (40) in /z", True),
        ("OSError: pop from an empty deq", "OSError: pop from an empty deque\nmore", True),
        ("OSError: pop from an empty deque", "IndexError: pop from an empty deque", False),
        ("AssertionError", "AssertionError: no_sync is refused", False),
        (
            "UnboundLocalError: local variable 'dim' referenced before assignment",
            "UnboundLocalError: cannot access local variable 'dim' where it is not associated",
            True,
        ),
        ("ZeroDivisionError", "ZeroDivisionError: division by zero", True),
        ("KeyError: 'lora.0'", "KeyError: 'exp_avg'", False),
        (
            "RuntimeError: Inference tensors cannot be saved for backward. To work around it, copy",
            "RuntimeError: Inference tensors cannot be saved for backward. Please do not use them",
            True,
        ),
        ("ValueError: It failed. The batch is empty", "ValueError: It failed. No such file", False),
    ],
)
def test_errors_are_alike_but_for_what_a_twin_changes(posted, raised, is_like):
    (error,) = tracebacks.errors(posted)
    assert error.is_like(*raised.split(": ", 1)) == is_like


@pytest.fixture
def tell(tmp_path, monkeypatch):
    (tmp_path / "index").mkdir()
    index = Index(tmp_path / "index")
    for version, (date, source) in RELEASES.items():
        index.publish("trl", version, date, files={"trl/trainer.py": source})
    monkeypatch.setenv("UV_INDEX", index.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def tell(text, day, is_last_day=True, wanted=("trl",)):
        frames, day, said = tracebacks.first_traceback(text), datetime.date.fromisoformat(day), []
        with Cache(tmp_path / "cache") as cache:
            found = traced.releases_in(frames, wanted, day, is_last_day, cache, said.append)
        return str(found.get("trl")), "".join(said)

    tell.index = index
    yield tell
    index.close()


@pytest.mark.parametrize(
    ("line", "day", "is_last_day", "release"),
    [
        (4, "2025-04-20", True, "1.2"),
        (4, "2025-05-20", True, "1.4"),
        (3, "2025-05-20", True, "1.0"),
        (5, "2025-03-20", True, "None"),
        (5, "2025-03-20", False, "1.3"),
        (9, "2025-05-20", True, "None"),
    ],
)
def test_the_last_release_with_those_lines_is_taken(tell, line, day, is_last_day, release):
    found, said = tell(CLEAN.replace("line 4", f"line {line}"), day, is_last_day)
    assert found == release
    assert ("fits no release of trl" if release == "None" else f"of trl {release}") in said


def test_far_from_the_day_the_last_of_each_series_is_tried(tell, monkeypatch):
    monkeypatch.setattr(traced, "MOST_TRIED", 6)
    monkeypatch.setattr(traced, "ALL_TRIED", 1)
    for patch in range(1, 9):
        tell.index.publish("trl", f"1.4.{patch}", f"2025-05-1{patch}")
    assert tell(CLEAN.replace("line 4", "line 3"), "2025-05-20")[0] == "1.0"


def test_only_a_wanted_librarys_own_frames_cost_a_download(tell):
    assert tell(CLEAN, "2025-05-20", wanted=["peft"]) == ("None", "")
    assert tell(CLEAN.replace(f"{SITE}/trl", "/home/me/trl"), "2025-05-20") == ("None", "")
    assert tell.index.requests == 0
    first, requests = tell(CLEAN, "2025-04-20"), tell.index.requests
    assert (tell(CLEAN, "2025-04-20"), tell.index.requests) == (first, requests)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        ("RuntimeError: lost 4096 rows", "This is the report's error: RuntimeError: lost 4096"),
        ("KeyError: 'rows'", "The report's error did not come: KeyError: 'rows'"),
    ],
)
def test_the_output_says_whether_the_error_is_the_reports(tmp_path, error, line):
    (tmp_path / "report.txt").write_text(f"It fails.\n[rank0]: {error}\n")
    script = f"{ENGINE}\nbuild(torch.nn.Linear(9, 9))\nraise RuntimeError('lost 40 rows')"
    _, text = run(tmp_path, "--versions=report.txt", "--report=out.md", "train.py", script=script)
    assert text.split("\n\n")[-2].startswith(line)
    assert line.partition(":")[0] in (tmp_path / "out.md").read_text()


@nightly
def test_a_real_traceback_brings_back_the_release_that_has_the_bug(tmp_path):
    """The bug was mended before the report's day, so the day alone would hide it."""
    script = f"""{ENGINE}
class Net(torch.nn.ModuleList):
    def forward(self, x):
        return self[0](x) if engine.global_steps == 2 else self[1](self[0](x))
engine = build(Net(torch.nn.Linear(9, 9) for _ in "ab"))
for _ in range(4):
    step(engine)
engine.save_checkpoint("out")
"""
    day = "date: 2024-12-20\n"
    _, first = on(tmp_path, "deepspeed 0.14.4", script)
    traceback = first[first.index("Traceback") : first.index("known bug [")]
    assert "whole  out/global_step4" in on(tmp_path, day, script)[1]
    status, text = on(tmp_path, day + traceback, script)
    assert (status, "This is the report's error: RuntimeError: still have" in text) == (1, True)
    assert re.search(r"deepspeed 0\.14\.[345]\b", text)


def test_a_refused_fraction_gets_its_own_cause_and_not_that_of_any_refused_config():
    error = "ValidationError: 1 validation error for DeepSpeedZeroConfig\n{}\n"
    error += "  Input should be a valid integer"
    assert "a fraction" in cause_of(error.format("stage3_prefetch_bucket_size"), []).cause
    assert "of the wrong kind" in cause_of(error.format("sub_group_size"), []).cause
