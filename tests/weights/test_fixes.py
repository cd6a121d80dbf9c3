"""Each fix that a finding gives, followed to the letter: the fault must then be gone.

A test names the whole text of the fix that it follows, so rewording one means following it again.
"""

import ast
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import pytest_zero3
from pytest_zero3 import WeightsError, check_weights, snapshot
from pytest_zero3.suite.modules import Mixed
from pytest_zero3.weights.base_config import given_config
from pytest_zero3.weights.checker import Checker
from pytest_zero3.weights.checks.configs import ConfigCheck
from pytest_zero3.weights.findings import GATHER_FLAG, KINDS
from pytest_zero3.weights.rescue.steps import Request, rescue
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_gradients import train
from tests.script.worlds import ENGINE
from tests.weights.helpers import llama, lora, moved, rewrite

OPTIM = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
UNDER_ZERO = pytest.mark.zero(stage=3, world_size=2)


def fix(text):
    return pytest.mark.parametrize("advice", [Advice(text)], ids=[""])


class Advice:
    followed = set()  # noqa: RUF012

    def __init__(self, text):
        self.text = text
        self.followed.add(text)

    def is_given(self, *args, **kwargs):
        self.is_among(check_weights(*args, values=True, **kwargs))

    def is_among(self, findings):
        assert self.text in [each.fix.partition("; the trained weights")[0] for each in findings]


def is_gone(*args, **kwargs):
    assert check_weights(*args, values=True, **kwargs) == []


def fixes_in_the_source():
    for file in (Path(pytest_zero3.__file__).parent / "weights").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            name = node.targets[0] if isinstance(node, ast.Assign) else None
            is_fix = getattr(node, "arg", getattr(name, "id", None)) in ("fix", "_FIX")
            if is_fix and isinstance(getattr(node, "value", None), ast.Constant):
                yield node.value.value


def test_every_fix_is_followed_here():
    assert Advice.followed == {*(kind.fix for kind in KINDS.values()), *fixes_in_the_source()}


ASKS_THE_ENGINE = f"""{ENGINE}
import types
net = torch.nn.Linear(9, 9)
net.config = types.SimpleNamespace(weight=0.5, is_off=False, name="net")
step(engine := build(net))
model = ASKED
print("weight:", getattr(model.config, "weight", 0.0))
harmless = getattr(engine.config, "is_off", False), getattr(engine.config, "name", None)
engine.save_checkpoint("out")
"""


@fix("read it from engine.module.config; where a library does this, upgrade it")
def test_wrong_setting(tmp_path, advice):
    options = "--tiny", "--narrow=0", "train.py"
    status, text = run(tmp_path, *options, script=ASKS_THE_ENGINE.replace("ASKED", "engine"))
    assert (status, advice.text in text, text.count("[wrong-setting]")) == (1, True, 1)
    assert "weight: 0.0" in text
    script = ASKS_THE_ENGINE.replace("ASKED", "engine.module")
    status, text = run(tmp_path, *options, script=script)
    assert (status, "weight: 0.5" in text) == (0, True)


SCHEDULES = f"""{ENGINE}
net = torch.nn.Linear(9, 9)
groups = [{{"params": [], "lr": 0.1}}, {{"params": [*net.parameters()], "lr": 0.002}}]
optimizer = torch.optim.AdamW(groups[FIRST:])
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
config = {{"train_batch_size": 2, "zero_optimization": {{"stage": 2}}}}
engine = deepspeed.initialize(None, net, optimizer, lr_scheduler=scheduler, config=config)[0]
step(engine)
engine.save_checkpoint("out")
"""


@fix("leave empty parameter groups out when you create the optimizer")
def test_wrong_learning_rate(tmp_path, advice):
    options = "--tiny", "--narrow=0", "train.py"
    status, text = run(tmp_path, *options, script=SCHEDULES.replace("FIRST", "0"))
    assert (status, advice.text in text, "expected 0.002, found 0.1" in text) == (1, True, True)
    assert run(tmp_path, *options, script=SCHEDULES.replace("FIRST", "1"))[0] == 0


@nightly
@fix("use a release of deepspeed or a config without this fault, and train again")
def test_wrong_gradients(tmp_path, advice):
    status, text, _ = train(tmp_path, 2, "accumulation", "--with=deepspeed==0.18.1")
    assert (status, advice.text in text) == (1, True)
    for stage, release in ((2, "0.18.3"), (1, "0.18.1")):
        status, _, unlike = train(tmp_path, stage, "accumulation", f"--with=deepspeed=={release}")
        assert (status, unlike) == (0, set())


# Under ZeRO


def trained(world, model=None, gathers=True):
    torch.manual_seed(0)
    engine = world.initialize(Mixed() if model is None else model, **{GATHER_FLAG: gathers or None})
    world.train(engine)
    return engine


def accelerated(world, gathers):
    accelerator = world.accelerator(world.config(**{GATHER_FLAG: gathers or None}))
    model = Mixed()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    model, _ = accelerator.prepare(model, optimizer)
    return accelerator, model


def gathered(parameters):
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(parameters))


def on_rank_0(world, state, name):
    if world.rank == 0:
        torch.save(state, world.tmp_path / name)
    world.barrier()
    return world.tmp_path / name


@UNDER_ZERO
@fix(f"put a barrier after the save; under ZeRO-3 set {GATHER_FLAG} to true")
def test_nothing_saved(zero_world, advice):
    for gathers, expect in ((False, advice.is_given), (True, is_gone)):
        engine, folder = trained(zero_world, gathers=gathers), zero_world.tmp_path / f"{gathers}"
        engine.save_16bit_model(str(folder))
        zero_world.barrier()
        expect(folder, engine)


@UNDER_ZERO
@fix("set that flag to true in the DeepSpeed config and save on every rank")
def test_no_tensors(zero_world, advice):
    for gathers, expect in ((False, advice.is_given), (True, is_gone)):
        accelerator, model = accelerated(zero_world, gathers)
        try:  # as the Trainer of transformers 4 does
            state = accelerator.get_state_dict(model)
        except ValueError:
            state = {}
        expect(on_rank_0(zero_world, state, f"{gathers}.pt"), model)
        type(accelerator.state)._reset_state(reset_partial_state=True)


@UNDER_ZERO
@fix(
    f"set {GATHER_FLAG} to true; then on every rank call engine.save_16bit_model(folder), "
    "or accelerator.get_state_dict(model), whose result rank 0 saves"
)
def test_empty_tensors(zero_world, advice):
    engine = trained(zero_world, gathers=False)
    advice.is_given(on_rank_0(zero_world, engine.module.state_dict(), "bad.pt"))
    (engine := trained(zero_world)).save_16bit_model(str(zero_world.tmp_path / "a"))
    zero_world.barrier()
    is_gone(zero_world.tmp_path / "a", engine)
    accelerator, model = accelerated(zero_world, True)
    is_gone(on_rank_0(zero_world, accelerator.get_state_dict(model), "b.pt"), model)


@UNDER_ZERO
@fix(
    "save the parameters, not their ds_tensor, inside deepspeed.zero.GatheredParameters, "
    "which every rank must enter"
)
def test_partial_tensors(zero_world, advice):
    model = trained(zero_world, torch.nn.Linear(7, 5)).module
    parts = {name: each.ds_tensor for name, each in model.named_parameters()}
    advice.is_given(on_rank_0(zero_world, parts, "bad.pt"), model)
    with gathered(model.parameters()):
        file = on_rank_0(zero_world, model.state_dict(), "good.pt")
    is_gone(file, model)


@UNDER_ZERO
@fix(
    "call peft's save_pretrained on rank 0, inside deepspeed.zero.GatheredParameters for "
    "every adapter's parameters, frozen ones too"
)
def test_adapter_name_in_keys(zero_world, advice):
    model = lora()
    model.add_adapter("frozen", lora(init_lora_weights=False).peft_config["default"])
    model.set_adapter("default")
    engine, folder = trained(zero_world, model), zero_world.tmp_path
    state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    if zero_world.rank == 0:
        model.save_pretrained(folder / "bad", state_dict=state)
    zero_world.barrier()
    advice.is_given(folder / "bad")
    with gathered(each for name, each in model.named_parameters() if "lora_" in name):
        if zero_world.rank == 0:
            model.save_pretrained(folder / "good")
    zero_world.barrier()
    is_gone(folder / "good", model)


@UNDER_ZERO
@fix("save the model itself (engine.module), or rename the keys")
def test_key_prefix(zero_world, advice):
    engine = trained(zero_world)
    with gathered(engine.parameters()):
        advice.is_given(wrapped := engine.state_dict(), engine)
        is_gone(engine.module.state_dict(), engine)
        is_gone({key.removeprefix("module."): each for key, each in wrapped.items()}, engine)


@UNDER_ZERO
@fix("compare with the model as it was at the save; give gathered tensors their ds_shape")
def test_wrong_shape(zero_world, advice):
    model = trained(zero_world, torch.nn.Linear(7, 5)).module
    truth = snapshot(model)
    advice.is_given(truth, torch.nn.Linear(8, 5))
    is_gone(truth, model)
    advice.is_given(turned := {**truth, "weight": truth["weight"].view(7, 5)}, model)
    is_gone({k: turned[k].view(each.ds_shape) for k, each in model.named_parameters()}, model)


@UNDER_ZERO
@fix("gather on every rank and wait for it; do not mix rank files from different saves")
def test_wrong_rank_slice(zero_world, advice):
    model = trained(zero_world, torch.nn.Linear(8, 8, bias=False)).module
    parts = [model.weight.ds_tensor.clone(), torch.rand(32)]  # before the other's has arrived
    if zero_world.rank == 1:
        parts.reverse()
    advice.is_given({"weight": torch.cat(parts).view(8, 8)}, model)
    torch.distributed.all_gather(parts, model.weight.ds_tensor, async_op=True).wait()
    is_gone({"weight": torch.cat(parts).view(8, 8)}, model)


@UNDER_ZERO
@fix("gather afresh for each save, and take the reference at the same step")
def test_stale_values(zero_world, advice):
    engine = trained(zero_world)
    earlier = dict(snapshot(engine))
    zero_world.train(engine)
    advice.is_given(earlier, engine)
    is_gone(on_rank_0(zero_world, engine._zero3_consolidated_16bit_state_dict(), "a.pt"), engine)


def by_hand(model, take):
    state = {}
    for name, each in model.named_parameters():
        with gathered([each]):
            state[name] = take(each)
    return state


@UNDER_ZERO
@fix("look tensors up by name, and clone each while it is gathered")
def test_swapped_values(zero_world, advice):
    layers = torch.nn.Sequential(torch.nn.Linear(5, 5, False), torch.nn.Linear(5, 5, False))
    model, buffer = trained(zero_world, layers).module, torch.empty(5, 5)
    advice.is_given(by_hand(model, lambda each: buffer.copy_(each.data)), model)
    is_gone(by_hand(model, lambda each: each.data.clone()), model)


@UNDER_ZERO
@fix("clone each tensor while it is gathered; for a lossy save, give a tolerance")
def test_wrong_values(zero_world, advice):
    model = trained(zero_world, torch.nn.Linear(7, 5)).module
    advice.is_given(by_hand(model, torch.rand_like), model)
    is_gone(by_hand(model, lambda each: each.data.clone()), model)
    advice.is_given(lossy := by_hand(model, lambda each: each.data.bfloat16().float()), model)
    is_gone(lossy, model, rtol=2**-8)


@UNDER_ZERO
@fix("if it was trained, check that the optimizer held its parameters, and save again")
def test_inert_adapter(zero_world, advice):
    for word, expect in (("lm_head", advice.is_given), ("", is_gone)):
        model = lora(modules_to_save=["lm_head"])
        held = [
            each for name, each in model.named_parameters() if each.requires_grad and word in name
        ]
        engine = zero_world.initialize(model, torch.optim.AdamW(held))
        zero_world.train(engine)
        state = dict(snapshot(engine))
        if zero_world.rank == 0:
            model.save_pretrained(zero_world.tmp_path / f"a{word}", state_dict=state)
            expect(zero_world.tmp_path / f"a{word}")


@pytest.mark.zero(stage=2, world_size=2)
@fix("clone the tensors before saving, or save with safetensors")
def test_bloated_file(zero_world, tmp_path, advice):
    model = torch.nn.Sequential(torch.nn.Linear(127, 129), torch.nn.Linear(129, 3))
    state = trained(zero_world, model).module[1].state_dict()
    torch.save(state, tmp_path / "a.pt")
    advice.is_given(tmp_path / "a.pt")
    torch.save({key: each.clone() for key, each in state.items()}, tmp_path / "a.pt")
    save_file(state, tmp_path / "b.safetensors")
    is_gone(tmp_path)


def into_the_same_tag(world, model, other):
    """A second run's save is cut short before rank 1 has replaced its optimizer's file."""
    folder, name = world.tmp_path / "run", OPTIM.format(1)
    trained(world, other).save_checkpoint(str(world.tmp_path / "first"), "tag")
    (engine := trained(world, model)).save_checkpoint(str(folder), "tag")
    world.barrier()
    if world.rank == 0:
        shutil.copy(folder / "tag" / name, world.tmp_path / name)
        shutil.copy(world.tmp_path / "first" / "tag" / name, folder / "tag" / name)
    world.barrier()
    return engine, folder


@UNDER_ZERO
@fix("save again under a new tag")
def test_partitions_that_do_not_add_up(zero_world, advice):
    engine, folder = into_the_same_tag(zero_world, torch.nn.Linear(7, 5), torch.nn.Linear(7, 9))
    advice.is_given(folder / "tag")
    engine.save_checkpoint(str(folder), "new")
    is_gone(folder / "new", engine)


@UNDER_ZERO
@fix("copy one whole tag again, or save under a new tag")
def test_files_of_different_steps(zero_world, tmp_path, advice):
    engine, folder = trained(zero_world), zero_world.tmp_path
    engine.save_checkpoint(str(folder), "old")
    zero_world.train(engine)
    engine.save_checkpoint(str(folder), "new")
    shutil.copytree(folder / "old", tmp_path / "copy")
    shutil.copy(folder / "new" / OPTIM.format(1), tmp_path / "copy")
    advice.is_given(tmp_path / "copy")
    shutil.copytree(folder / "old", tmp_path / "copy", dirs_exist_ok=True)
    is_gone(tmp_path / "copy")
    is_gone(folder / "new", engine)


# On files


def copy_again(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True)


@fix("copy the files from every node, or save again")
def test_missing_file(made, tmp_path, advice):
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    for rank, node in enumerate(nodes):
        shutil.copytree(
            made / "stage3", node, ignore=shutil.ignore_patterns(f"*rank_{1 - rank}_mp*")
        )
    advice.is_given(nodes[0])
    copy_again(nodes[1], nodes[0])
    is_gone(nodes[0], made.kept("stage3"))


@fix("copy or save it again, with one writer per file")
def test_damaged_file(tmp_path, advice):
    (model := llama()).save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 5000)
    advice.is_given(tmp_path)
    model.save_pretrained(tmp_path)
    is_gone(tmp_path, model)


@fix("copy each rank's own file again, under its own name")
def test_swapped_rank_files(made, tmp_path, advice):
    tag, source = made.copy("stage3/global_step2", tmp_path), made / "stage3" / "global_step2"
    shutil.copy(source / OPTIM.format(0), tag / OPTIM.format(1))
    advice.is_given(tag)
    shutil.copy(source / OPTIM.format(1), tag / OPTIM.format(1))
    is_gone(tag)


@fix("to resume, copy every *_optim_states.pt of this tag beside it")
def test_cannot_resume(made, tmp_path, advice):
    shutil.copy(made / "stage2" / "global_step2" / "mp_rank_00_model_states.pt", tmp_path)
    advice.is_given(tmp_path)
    for file in (made / "stage2" / "global_step2").glob("*_optim_states.pt"):
        shutil.copy(file, tmp_path)
    is_gone(tmp_path)


@fix("if files were copied by hand, copy one whole tag again")
def test_copies_disagree(made, tmp_path, advice):
    tag = made.copy("stage2-sgd/global_step2", tmp_path)
    shutil.copy(made / "stage2-sgd" / "global_step1" / "mp_rank_00_model_states.pt", tag)
    advice.is_given(tag)
    copy_again(made / "stage2-sgd" / "global_step2", tag)
    is_gone(tag)


@fix("write the tag's name into it, as in `echo global_step500 > latest`")
def test_an_empty_latest(made, tmp_path, advice):
    ((folder := made.copy("stage3", tmp_path)) / "latest").write_text("")
    advice.is_given(folder)
    subprocess.run("echo global_step2 > latest", shell=True, cwd=folder, check=True)
    is_gone(folder, made.kept("stage3"))


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
@fix("run `git lfs install && git lfs pull` in it")
def test_lfs_pointer(tmp_path, advice):
    def shell(command, cwd, home):
        (tmp_path / home).mkdir(exist_ok=True)
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / home), "GIT_CONFIG_NOSYSTEM": "1"}
        subprocess.run(command, shell=True, cwd=tmp_path / cwd, env=env, check=True)

    (model := llama()).save_pretrained(tmp_path / "origin")
    commit = "git add -A && git -c user.name=a -c user.email=a@example.invalid commit -m model"
    shell(
        f"git init && git lfs install && git lfs track '*.safetensors' && {commit}", "origin", "a"
    )
    shell('git clone "file://$PWD/origin" clone', "", "b")
    advice.is_given(tmp_path / "clone")
    shell("git lfs install && git lfs pull", "clone", "b")
    is_gone(tmp_path / "clone", model)


@fix("save again into an empty folder")
def test_index_mismatch(tmp_path, advice):
    (model := llama()).save_pretrained(tmp_path / "a", max_shard_size="10kB")
    first, second, *_ = sorted((tmp_path / "a").glob("model-*"))
    shutil.copy(first, second)
    advice.is_given(tmp_path / "a")
    model.save_pretrained(tmp_path / "b", max_shard_size="10kB")
    is_gone(tmp_path / "b", model)


@fix("unwrap the model before saving, or remove that name from the keys")
def test_wrapper_name_in_keys(advice):
    compiled = torch.compile(model := Mixed())
    advice.is_given(state := compiled.state_dict(), model)
    is_gone(compiled._orig_mod.state_dict(), model)
    is_gone({key.replace("_orig_mod.", ""): each for key, each in state.items()}, model)


@fix("call merge_and_unload() first, or save the adapter with peft")
def test_adapters_in_a_plain_model(tmp_path, advice):
    model = moved(lora())
    model.get_base_model().save_pretrained(tmp_path / "bad")
    advice.is_given(tmp_path / "bad")
    model.save_pretrained(tmp_path / "adapter")
    is_gone(tmp_path / "adapter", model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    is_gone(tmp_path / "merged")


@fix("save every key of state_dict(), not named_parameters() or the trainable ones alone")
def test_missing_keys(advice):
    advice.is_given(dict((model := Mixed(tied=False)).named_parameters()), model)
    is_gone(model.state_dict(), model)


@fix("save every key of state_dict(), or use save_pretrained")
def test_a_missing_tied_name(tmp_path, advice):
    advice.is_given(dict((model := llama(tie_word_embeddings=True)).named_parameters()), model)
    is_gone(model.state_dict(), model)
    model.save_pretrained(tmp_path)
    is_gone(tmp_path, model)


@fix("save the adapter again; if its base really lacks these layers, give that with --base")
def test_a_gap_in_an_adapter(tmp_path, tiny_model, advice):
    def drop_layer_1(state):
        for key in [key for key in state if ".layers.1." in key]:
            del state[key]

    (model := moved(lora(llama(num_hidden_layers=3)))).save_pretrained(tmp_path / "a")
    rewrite(tmp_path / "a" / "adapter_model.safetensors", drop_layer_1)
    advice.is_given(tmp_path / "a")
    model.save_pretrained(tmp_path / "a")
    is_gone(tmp_path / "a")

    kinds = ["full_attention", "conv", "full_attention"]
    hybrid = tiny_model("lfm2", num_hidden_layers=3, layer_types=kinds)
    hybrid.config.save_pretrained(tmp_path / "base")
    moved(lora(hybrid)).save_pretrained(tmp_path / "b")
    advice.is_given(tmp_path / "b")
    with_base = Checker(against_config=ConfigCheck(base=given_config(str(tmp_path / "base"))))
    assert [each.findings for each in with_base.results(tmp_path / "b")] == [[]]


@fix("correct peft_type, or save the adapter again")
def test_a_wrong_peft_type(tmp_path, advice):
    moved(lora()).save_pretrained(tmp_path)
    rewrite(tmp_path / "adapter_config.json", lambda config: config.update(peft_type="lora"))
    advice.is_given(tmp_path)
    rewrite(tmp_path / "adapter_config.json", lambda config: config.update(peft_type="LORA"))
    is_gone(tmp_path)


@fix("compare with the model that was saved, and save into an empty folder")
def test_unexpected_keys(tmp_path, advice):
    (model := llama()).save_pretrained(tmp_path)
    advice.is_given(tmp_path, llama(num_hidden_layers=1))
    is_gone(tmp_path, model)


@fix("save the config and the weights together, from the same model")
def test_config_mismatch(tmp_path, advice):
    (model := llama()).config.save_pretrained(tmp_path)
    model.resize_token_embeddings(71)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    advice.is_given(tmp_path)
    model.save_pretrained(tmp_path)
    is_gone(tmp_path, model)


@fix("cast floating-point tensors only")
def test_wrong_dtype(advice):
    state = (model := Mixed()).state_dict()
    advice.is_given({key: each.half() for key, each in state.items()}, model)
    is_gone({k: v.half() if v.is_floating_point() else v for k, v in state.items()}, model)


@fix("go back to an earlier checkpoint; prefer bfloat16 to float16")
def test_non_finite(tmp_path, advice):
    (model := llama()).save_pretrained(tmp_path / "checkpoint-1")
    model.lm_head.weight.data[0, 0] = 1e6
    advice.is_given({key: each.half() for key, each in model.state_dict().items()})
    is_gone(tmp_path / "checkpoint-1")
    is_gone({key: each.bfloat16() for key, each in model.state_dict().items()})


@fix("copy or save it again; for weights that are zero on purpose, compare with --reference")
def test_zero_filled(tmp_path, advice):
    (model := llama(hidden_size=64)).save_pretrained(tmp_path)
    rewrite(
        tmp_path / "model.safetensors", lambda s: s["lm_head.weight"].view(-1)[999:2999].zero_()
    )
    advice.is_given(tmp_path)
    model.save_pretrained(tmp_path)
    is_gone(tmp_path)
    model.lm_head.weight.data.view(-1)[999:2999] = 0
    model.save_pretrained(tmp_path)
    is_gone(tmp_path, model)


# Of a rescue


def refused(*args, **options):
    with pytest.raises(WeightsError) as caught:
        rescue(Request(*args, **options), lambda *_: None)
    return caught.value.findings


def rescued(path, output, **options):
    rescue(Request(path, output, **options), lambda *_: None)
    return output


@fix("copy it from the node that wrote it, or rescue an earlier checkpoint")
def test_a_rescue_without_a_rank(made, tmp_path, advice):
    folder, name = made.copy("stage3", tmp_path), f"global_step2/{OPTIM.format(1)}"
    (folder / name).unlink()
    advice.is_among(refused(folder, tmp_path / "a"))
    is_gone(rescued(folder / "global_step1", tmp_path / "a"), made / "stage3" / "global_step1")
    shutil.copy(made / "stage3" / name, folder / name)
    is_gone(rescued(folder, tmp_path / "b"), made.kept("stage3"))


@fix("no rank files are beside it; give the path of a checkpoint that has them")
def test_a_rescue_of_placeholders(made, tmp_path, advice):
    shutil.copy(made / "engine-state-dict.pt", tmp_path)
    advice.is_among(refused(tmp_path / "engine-state-dict.pt", tmp_path / "a"))
    is_gone(rescued(made / "stage3", tmp_path / "a"), made.kept("stage3"))


@fix("give the run's own config with --config; --plain writes the tensors that there are")
def test_a_rescue_with_another_config(made, tmp_path, advice):
    folder, truth = made.copy("trainer/checkpoint-2", tmp_path), made.kept("trainer")
    llama(intermediate_size=40).config.save_pretrained(folder)
    advice.is_among(refused(folder, tmp_path / "a"))
    is_gone(rescued(folder, tmp_path / "a", configs=[str(made / "trainer")]), truth)
    is_gone(rescued(folder, tmp_path / "b", plain=True), truth)
