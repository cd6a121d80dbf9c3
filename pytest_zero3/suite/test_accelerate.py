"""accelerate's savers, and its ``zero3_init_flag``."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_zero3.suite.invariants import check_load, check_resume, check_save
from pytest_zero3.suite.recipes import Plain, Pretrained
from pytest_zero3.suite.scenario import BF16, STAGE_3, Case, Scenario, Trained, needs, scenarios

pytestmark = pytest.mark.accelerate

LLAMA = Pretrained("llama")
UNTIED = Plain(tied=False)
TRANSFORMERS = [needs("transformers")]


def prepare(case: Case, init: bool, seed: int = 0) -> tuple[Any, Any]:
    import torch

    accelerator = case.world.accelerator(case.config, zero3_init_flag=init)
    if init:
        model = case.model(seed)
    else:
        with case.without_zero():
            model = case.model(seed)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    return accelerator, accelerator.prepare(model, optimizer)[0]


def through(saver: Callable[..., object]) -> Callable[..., Trained]:
    def route(case: Case, init: bool = False, **options: Any) -> Trained:
        (accelerator, engine), folder = prepare(case, init), case.new_folder()
        case.world.train(engine)

        def save() -> Path:
            saver(accelerator, engine, folder, **options)
            return folder

        return Trained(engine.module, save)

    return route


@through
def get_state_dict(accelerator: Any, engine: Any, folder: Path) -> None:
    accelerator.save(accelerator.get_state_dict(engine), folder / "pytorch_model.bin")


@through
def save_model(accelerator: Any, engine: Any, folder: Path, **options: Any) -> None:
    accelerator.save_model(engine, str(folder), **options)


@through
def save_pretrained(accelerator: Any, engine: Any, folder: Path) -> None:
    state = accelerator.get_state_dict(engine)
    if accelerator.is_main_process:
        accelerator.unwrap_model(engine).save_pretrained(str(folder), state_dict=state)


@through
def save_state(accelerator: Any, engine: Any, folder: Path) -> None:
    accelerator.save_state(str(folder))


def after_training_arguments(case: Case) -> Trained:
    """As a trainer with an ``Accelerator`` of its own does, under ``accelerate launch``."""
    import torch
    from accelerate import Accelerator
    from transformers import TrainingArguments

    (file := case.fixture("tmp_path") / "config.json").write_text(json.dumps(case.config))
    case.fixture("monkeypatch").setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(file))
    case.fixture("monkeypatch").setenv("ACCELERATE_USE_DEEPSPEED", "true")
    TrainingArguments(str(case.new_folder()), report_to=[])
    accelerator, model, folder = Accelerator(), case.model(), case.new_folder()
    engine = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))[0]
    case.world.train(engine)

    def save() -> Path:
        accelerator.save(accelerator.get_state_dict(engine), folder / "pytorch_model.bin")
        return folder

    return Trained(engine.module, save)


INIT = {"init": True}


@scenarios(
    Scenario("get_state_dict", Plain(), get_state_dict),
    Scenario("get_state_dict_bf16", Plain(), get_state_dict, BF16),
    Scenario("get_state_dict_init", LLAMA, get_state_dict, {}, INIT, [STAGE_3, *TRANSFORMERS]),
    Scenario("after_training_arguments", Plain(), after_training_arguments, marks=TRANSFORMERS),
    Scenario("save_model", UNTIED, save_model),
    Scenario("save_model_sharded", UNTIED, save_model, options={"max_shard_size": 300}),
    Scenario("save_model_torch", Plain(), save_model, options={"safe_serialization": False}),
    Scenario("save_model_init", LLAMA, save_model, {}, INIT, [STAGE_3, *TRANSFORMERS]),
    Scenario("save_pretrained", Pretrained("gpt2"), save_pretrained, marks=TRANSFORMERS),
    Scenario("save_state", Plain(), save_state),
    Scenario("save_state_init", LLAMA, save_state, {}, INIT, [STAGE_3, *TRANSFORMERS]),
)
def test_accelerate_save(case: Case) -> None:
    check_save(case)


def three_steps(case: Case, folder: Path, resume: bool, init: bool = False) -> Any:
    accelerator, engine = prepare(case, init, seed=resume)
    if resume:
        accelerator.load_state(str(folder))
    else:
        case.world.train(engine, 2)
        accelerator.save_state(str(folder))
    case.world.train(engine, 1)
    # accelerate allows one DeepSpeed set-up per process, and a real resume is a new process.
    type(accelerator.state)._reset_state(reset_partial_state=True)
    return engine


@scenarios(
    Scenario("plain", Plain(), three_steps),
    Scenario("init", LLAMA, three_steps, {}, INIT, [STAGE_3, *TRANSFORMERS]),
)
def test_accelerate_resume(case: Case) -> None:
    check_resume(case)


def load(case: Case, zero: bool) -> Any:
    accelerator = case.world.accelerator(zero3_init_flag=True) if zero else None
    model = case.model()
    del accelerator  # transformers holds its config only weakly, so it had to live this long
    return model


@STAGE_3
@scenarios(Scenario("on", LLAMA, load, marks=TRANSFORMERS))
def test_init_flag_loads_the_same(case: Case) -> None:
    check_load(case)


@STAGE_3
@scenarios(Scenario("off", LLAMA, load, marks=TRANSFORMERS))
def test_init_flag_is_obeyed(case: Case) -> None:
    accelerator = case.world.accelerator(zero3_init_flag=False)
    weight = case.model().lm_head.weight
    assert accelerator.state.deepspeed_plugin.zero3_init_flag is False
    assert weight.numel(), "partitioned on loading, although zero3_init_flag is False"
