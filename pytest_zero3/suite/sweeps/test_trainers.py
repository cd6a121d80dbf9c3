"""Every trl trainer that needs no server or GPU: two steps and a save under ZeRO."""

from __future__ import annotations

import dataclasses
import inspect
import zlib
from importlib import import_module
from typing import Any

import pytest

from pytest_zero3 import assert_same_weights, snapshot
from pytest_zero3.suite.recipes import Pretrained
from pytest_zero3.suite.scenario import Case, Scenario, scenarios
from pytest_zero3.suite.sweeps.oracle import assert_moved, plainly
from pytest_zero3.suite.sweeps.registries import trainers

pytestmark = [pytest.mark.trl, pytest.mark.filterwarnings("ignore")]

POLICY, SCORER = Pretrained("llama"), Pretrained("llama", head="classifier", num_labels=1)
_ASKED = [{"role": "user", "content": "say it"}]
_YES, _NO = ([{"role": "assistant", "content": text}] for text in ("yes", "not so"))
#: Each trainer gets those of these that its config has.
_ARGUMENTS = {
    **{"bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "max_steps": 2},
    **{"num_generations": 2, "max_completion_length": 3, "max_new_tokens": 3},
    **{"per_device_train_batch_size": 2, "learning_rate": 1e-2, "report_to": []},
    **{"distillation_topk": 8, "use_uld_loss": False, "success_reward_threshold": 0.0},
    "disable_tqdm": True,
}


def _reward(completions: list[Any], **_: Any) -> list[float]:
    return [zlib.crc32(str(each).encode()) % 100 / 100 for each in completions]


def _row(cls: Any, takes: set[str]) -> dict[str, Any]:
    """A row of the type of data set that this trainer reads."""
    if any(each.__name__ == "SFTTrainer" for each in cls.__mro__) or "IWOPD" in cls.__name__:
        return {"messages": _ASKED + _YES}
    if "reward_funcs" not in takes and '"chosen"' in inspect.getsource(
        inspect.getmodule(cls) or cls
    ):
        return {"prompt": _ASKED, "chosen": _YES, "rejected": _NO}
    return {"prompt": _ASKED, "privileged_context": "yes"}


def train(case: Case, kind: str, module: str, zero: bool) -> Any:
    from datasets import Dataset

    home, world = import_module(module), case.world
    config, cls = getattr(home, f"{kind}Config"), getattr(home, f"{kind}Trainer")
    fields = {each.name for each in dataclasses.fields(config)}
    options = {name: value for name, value in _ARGUMENTS.items() if name in fields}
    if zero:
        args = world.training_args(config, case.config, **options)
    else:
        on_cpu = world.device.type == "cpu"
        args = config(str(case.new_folder()), use_cpu=on_cpu, **options)
    takes = {name for each in cls.__mro__ for name in inspect.signature(each.__init__).parameters}
    teacher = POLICY.publish(case, 1)[1]
    if world.rank == 0:  # Some trainers look for its tokenizer beside it.
        case.fixture("tiny_tokenizer").save_pretrained(teacher)
    world.barrier()
    others = {name: case.model(1) for name in sorted(takes & {"ref_model", "teacher_model"})}
    others |= {"reward_funcs": _reward} if "reward_funcs" in takes else {}
    trainer = cls(
        model=case.model(),
        args=args,
        train_dataset=Dataset.from_list([_row(cls, takes)] * 32),
        processing_class=case.fixture("tiny_tokenizer"),
        **others,
    )
    trainer.train()
    return trainer


def _trained_without_zero(case: Case, before: Any) -> set[str]:
    """The weights that the trainer changes under plain data parallelism."""
    import torch
    from accelerate.state import AcceleratorState

    after = snapshot(case.run(zero=False).model)
    AcceleratorState._reset_state()
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved, "no weight changes"
    return moved


@scenarios(
    *(
        Scenario(
            kind.lower(),
            SCORER if kind == "Reward" else POLICY,
            train,
            options={"kind": kind, "module": module},
        )
        for kind, module in trainers().items()
    )
)
def test_trainer_trains_and_saves(case: Case) -> None:
    with plainly(case):
        before = snapshot(case.model())
        moved = _trained_without_zero(case, before)
    trainer = case.run(zero=True)
    truth, folder = snapshot(trainer.model), case.new_folder()
    assert_moved(moved, before, truth)
    trainer.save_model(str(folder))
    case.world.barrier()
    assert_same_weights(folder, truth)
