"""The many forms in which scripts save weights, and the things that only look like them."""

import re

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE, entries

SETUP = f"""{ENGINE}
import gzip, pickle, numpy
from deepspeed.utils import safe_get_full_grad
net = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 5))
first = copy.deepcopy(net.state_dict())
engine = build(net, stage3_param_persistence_threshold=0)
engine.backward(engine(torch.randn(2, 9)).square().sum())
grads = {{k: safe_get_full_grad(v) for k, v in net.named_parameters()}}
engine.step()
with GatheredParameters(list(net.parameters())):
    whole = {{k: v.clone() for k, v in net.state_dict().items()}}
if RANK == 0:
"""
SOUND = [
    'torch.save((whole, 3), "pair.pt")',
    'torch.save(first, "before.pt")',
    'torch.save(grads, "rank0.pt")',
    'torch.save({"loss": 1.0, "gradients": grads}, "debug.pt")',
    'torch.save({k: v**2 for k, v in grads.items()}, "fisher.pt")',
    'torch.save({k: v - first[k] for k, v in whole.items()}, "delta.pt")',
    'torch.save({k: v > 0 for k, v in whole.items()}, "signs.pt")',
    'torch.save({k: v.norm() for k, v in whole.items()}, "sizes.pt")',
    'with gzip.open("small.pt.gz", "wb") as file: torch.save(whole, file)',
    'numpy.savez("arrays.npz", **{k: v.numpy() for k, v in whole.items()})',
    'torch.save(torch.empty(0), "predictions.pt")',
]
#: These are judged by their files, and the others as they are written.
BROKEN_FILES = [
    'torch.save([net.state_dict(), 3], "pair.pt")',
    'torch.save({"model": whole, "head": net[1].state_dict()}, "two.pt")',
    'torch.save(first, "last.pt")',
    'torch.save(first, "grad_accum_4.pt")',
    'torch.save(net.state_dict(), "delta.pt")',
]
BROKEN_LINES = [
    'torch.save([each.data for each in net.parameters()], "list.pt")',
    'torch.save(net[1].weight.data, "head.pt")',
    'with open("model.pkl", "wb") as file: pickle.dump(net.state_dict(), file)',
    'numpy.save("head.npy", net[1].weight.detach().numpy())',
    'numpy.savez("all.npz", **{k: v.numpy() for k, v in net.state_dict().items()})',
    'with gzip.open("small.pt.gz", "wb") as file: torch.save(net.state_dict(), file)',
]


def saving(folder, lines):
    script = SETUP + "".join(f"    {each}\n" for each in lines)
    return run(folder, "--tiny", "--narrow=0", "train.py", script=script)


@nightly
def test_what_is_no_weights_is_neither_broken_nor_counted(tmp_path):
    status, text = saving(tmp_path, SOUND)
    assert (status, re.findall(r"(?m)^  whole +(\S+)", text)) == (0, ["pair.pt", "before.pt"])


@nightly
def test_placeholders_and_old_values_are_found_in_every_form(tmp_path):
    status, text = saving(tmp_path, BROKEN_FILES + BROKEN_LINES)
    states = [entries(text, each.split('"')[-2])[0][0] for each in BROKEN_FILES]
    assert (status, set(states)) == (1, {"BROKEN"})
    assert re.findall(r"saved by train\.py:\d+: (.*)", text) == BROKEN_LINES


@nightly
def test_the_fix_for_a_bare_weight(tmp_path):
    script = SETUP.removesuffix("if RANK == 0:\n") + (
        "with GatheredParameters(net[1].weight):\n"
        "    weight = net[1].weight.detach().clone()\n"
        "if RANK == 0:\n"
        "    numpy.save('head.npy', weight.numpy())\n"
        "    assert numpy.load('head.npy').shape == (5, 9)\n"
    )
    args = "--tiny", "--narrow=0", "--checks-itself", "train.py"
    assert run(tmp_path, *args, script=script)[0] == 0


MERGING = f"""{ENGINE}
import peft, transformers
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=24, num_attention_heads=2)
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
lora = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["lm_head"])
engine = build(net := peft.get_peft_model(base, lora), stage3_param_persistence_threshold=0)
engine.backward(engine(ids := torch.arange(4, 20)[None], labels=ids).loss)
engine.step()

def plain():
    state = {{k: v for k, v in base.state_dict().items() if "lora_" not in k and "orig" not in k}}
    names = (k.replace(".base_layer", "").replace(".modules_to_save.default", "") for k in state)
    return dict(zip(names, map(torch.clone, state.values())))

with GatheredParameters(list(net.parameters())):
    net.merge_adapter()
    merged = plain()
    net.unmerge_adapter()
if RANK == 0:
    base.save_pretrained("merged", state_dict=dict(merged))
    torch.save(merged, "merged.pt")
    base.save_pretrained("empty", state_dict=plain())
    base.save_pretrained("half", state_dict={{k: v for k, v in merged.items() if ".1." not in k}})
    merged["model.embed_tokens.weight"] += 1
    base.save_pretrained("changed", state_dict=merged)
"""


@nightly
def test_a_merged_model_is_held_to_the_live_one_under_its_plain_keys(tmp_path):
    _, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=MERGING)
    for name in ("merged/model.safetensors", "merged.pt"):
        [(state, remarks)] = entries(text, name)
        assert (state, "but for the values of 3 tensors" in remarks) == ("whole", True)
    for name in ("empty", "half", "changed"):
        assert entries(text, f"{name}/model.safetensors")[0][0] == "BROKEN"
    assert "base_layer" not in text.partition("ranks:\n")[2]


ADAPTER_ALONE = """
own = net.state_dict
net.state_dict = (lambda self, *_, **__: peft.get_peft_model_state_dict(self, own())).__get__(net)
"""


@nightly
@pytest.mark.parametrize("replacement", [ADAPTER_ALONE, ""], ids=["replaced", "removed"])
def test_a_replaced_state_dict_is_named(tmp_path, replacement):
    script = MERGING.partition("engine = build")[0] + (
        f"net = peft.get_peft_model(base, lora){replacement}\n"
        "engine = build(net, stage=2)\n"
        "engine.backward(engine(ids := torch.arange(4, 20)[None], labels=ids).loss)\n"
        "engine.step()\n"
        "engine.save_checkpoint('ranks')\n"
    )
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (status, "fix:   remove that replacement" in text) == (bool(replacement),) * 2


@nightly
@pytest.mark.parametrize(("guard", "status"), [("True", 1), ("RANK == 0", 0)])
def test_a_rank_that_has_no_state_dict_must_not_write_the_file(tmp_path, guard, status):
    script = f"""{ENGINE}
step(engine := build(torch.nn.Linear(9, 9)))
state = engine._zero3_consolidated_16bit_state_dict()
if {guard}:
    torch.save(state, "bare.pt")
    torch.save({{"epoch": 1, "net": state}}, "nested.pt")
"""
    found, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (found, text.count("BROKEN")) == (status, 2 * status)
    assert ("fix:   write the file on rank 0 only" in text) == bool(status)


PARTS = f"""{ENGINE}
import transformers
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=24, num_attention_heads=2)
net = torch.nn.Linear(9, 9)
net.head = torch.nn.Linear(9, 5)
net.body = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
engine = build(net)
whole = engine._zero3_consolidated_16bit_state_dict()
if RANK == 0:
    part = lambda name: {{k.removeprefix(name): v for k, v in whole.items() if k.startswith(name)}}
    net.body.save_pretrained("body", state_dict=part("body."))
    net.body.save_pretrained("wrappers", state_dict=dict(whole))
    torch.save(part("body."), "body.pt")
    torch.save({{k: v + 1 for k, v in part("body.").items()}}, "changed.pt")
    torch.save({{"logits": torch.full((4, 3), -torch.inf)}}, "outputs.pt")
    torch.save({{"rng": torch.get_rng_state()}}, "progress.pt")
"""


@nightly
def test_a_part_is_held_to_its_module(tmp_path):
    _, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=PARTS)
    assert dict(each[::-1] for each in re.findall(r"(?m)^  (whole|BROKEN) +(\S+)", text)) == {
        "body/model.safetensors": "whole",
        "wrappers/model.safetensors": "BROKEN",
        "body.pt": "whole",
        "changed.pt": "BROKEN",
    }
