"""Break DeepSpeed's training, and a shipped parity scenario must notice and say how.

Each mutant lives in one world, so nothing needs undoing.
"""

import pytest
from wrapt import wrap_function_wrapper

from pytest_zero3 import ParityError
from pytest_zero3.suite.parity import check_parity, row

pytestmark = [
    pytest.mark.zero(stage=2, world_size=2),
    pytest.mark.zero_requires("accelerate", "transformers", "lightning"),
]


def scale_loss(factor):
    """``factor(engine)`` multiplies each loss on its way into backward."""

    def wrapper(wrapped, engine, args, kwargs):
        return wrapped(args[0] * factor(engine), *args[1:], **kwargs)

    return "backward", wrapper


def after(method, change):
    def wrapper(wrapped, engine, args, kwargs):
        wrapped(*args, **kwargs)
        change(engine)

    return method, wrapper


def drop(micro_step):
    return scale_loss(lambda engine: engine.micro_steps % 3 != micro_step)


def one_rate_for_all(engine):
    first, second = engine.optimizer.param_groups
    second["lr"] = first["lr"]


def rank_1_drifts(engine):
    if engine.global_rank == 1 and engine.global_steps == 3:
        engine.module.first.bias.data[0] += 1e-3


ACCUMULATION = ("engine", "accumulation")

#: The mutant, the row that must catch it, and what that must say.
MUTANTS = {
    "scale_off_by_a_thousandth": (scale_loss(lambda _: 1.001), ACCUMULATION, "no common mistake"),
    "first_micro_batch_dropped": (drop(0), ACCUMULATION, "if it drops the first micro-batch"),
    "last_dropped_in_bf16": (drop(2), (*ACCUMULATION, "bf16"), "if it drops the last micro-batch"),
    "not_divided": (scale_loss(lambda _: 3), ("accelerate", "accumulation"), "does not divide"),
    "divided_twice": (scale_loss(lambda _: 1 / 3), ("trainer", "accumulation"), "twice$"),
    "summed_over_ranks": (scale_loss(lambda _: 2), ("fabric", "accumulation"), "sums the ranks'"),
    "not_clipped": (
        after("__init__", lambda engine: setattr(engine.optimizer, "clip_grad", 0)),
        *(("engine", "clipping"), "if it does not clip$"),
    ),
    "scheduler_lost": (
        after("__init__", lambda engine: setattr(engine, "lr_scheduler", None)),
        *(("engine", "scheduler"), "never steps the scheduler$"),
    ),
    "groups_merged": (
        after("__init__", one_rate_for_all),
        ("engine", "groups"),
        "off: head.weight",
    ),
    "frozen_weight_lost": (
        after("step", lambda e: e.global_steps == 3 and e.module.last.bias.fill_(float("nan"))),
        *(("engine", "frozen"), "furthest off: last.bias inf\n"),
    ),
    "one_rank_drifts": (
        after("step", rank_1_drifts),
        *(("engine", "tied"), "(?s)off: first.bias .*these are rank 1's"),
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_parity_catches(zero_world, name):
    (method, wrapper), chosen, symptom = MUTANTS[name]
    from pytest_zero3.suite.test_parity import test_parity as shipped

    scenario = row(*chosen)
    (rows,) = [mark.args[1] for mark in shipped.pytestmark if mark.name == "parametrize"]
    assert scenario.id in [each.id for each in rows]
    wrap_function_wrapper("deepspeed", f"DeepSpeedEngine.{method}", wrapper)
    with pytest.raises(ParityError, match=symptom):
        check_parity(zero_world, *scenario.values)
