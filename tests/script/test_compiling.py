"""A missing compiler on a GPU is no verdict. The events are scripted, with DeepSpeed's frames."""

import pytest

from pytest_zero3.script.ending import COULD_NOT_RUN, failure_of
from pytest_zero3.world.records import Fault, JobResult, RankRecord

SCRIPT = ["train.py", 9, "<module>", "deepspeed.initialize(...)"]
BUILDER = ["/env/site-packages/deepspeed/ops/op_builder/builder.py", 551, "jit_load", ""]
BATON = ["/env/site-packages/torch/utils/file_baton.py", 42, "wait", ""]
ENGINE = ["/env/site-packages/deepspeed/runtime/engine.py", 1, "step", ""]


def ended(frame, how):
    record = RankRecord(0, 1000)
    record.began, record.status, record.events = True, 1, [{"kind": "started"}]
    result = JobResult([record], device="cuda")
    if how == "raised":
        error = {"type": "CUDAMismatchException", "message": "12.4 is not 13.0", "echo": False}
        record.raised = {"error": error, "stack": [SCRIPT, frame], "classes": [], "ours": False}
    else:
        record.beat, result.fault = {"stack": [SCRIPT, frame]}, Fault("Timeout", "timed out")
    return failure_of("train.py", result, [])


@pytest.mark.parametrize(
    ("frame", "how", "fix"), [(BUILDER, "raised", "CUDA_HOME"), (BATON, "hung", "`lock`")]
)
def test_a_build_that_fails_or_lasts_is_no_verdict(frame, how, fix):
    failure = ended(frame, how)
    assert (failure.excuse, fix in failure.text) == (COULD_NOT_RUN, True)
    assert ended(ENGINE, how).excuse is None
