"""What a script asks for and ZeRO drops without an error, and the fix for each."""

import pytest

from tests.cli.test_run import run
from tests.script.worlds import ENGINE

INITIALISES = f"""{ENGINE}
with deepspeed.zero.Init(config_dict_or_path={{"train_batch_size": 2}}):
    net = torch.nn.Linear(9, 9)
with GatheredParameters(net.bias, modifier_rank=0, enabled=GATHERS):
    torch.nn.init.zeros_(net.bias)
with GatheredParameters(net.weight, modifier_rank=0, enabled=GATHERS):
    net.weight.data.normal_(std=100)
with GatheredParameters([net.weight, net.bias]):
    print("has its values:", bool(net.weight.std() > 10 and not net.bias.any()))
step(engine := build(net))
engine.save_checkpoint("out")
"""


@pytest.mark.parametrize("gathers", [False, True])
def test_an_initialiser_is_lost_unless_the_weight_is_gathered(tmp_path, gathers):
    script = INITIALISES.replace("GATHERS", str(gathers))
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert f"has its values: {gathers}" in text
    assert (status, text.count("initialised by train.py")) == ((0, 0) if gathers else (1, 2))


AVERAGES = f"""{ENGINE}
with deepspeed.zero.Init(config_dict_or_path={{"train_batch_size": 2}}):
    net, average = torch.nn.Linear(9, 9), torch.nn.Linear(9, 9)
with GatheredParameters([net.weight, average.weight], modifier_rank=MODIFIER):
    old = average.weight.clone()
    average.weight.data.lerp_(net.weight.data, 0.01)
with GatheredParameters(average.weight):
    print("has moved:", not average.weight.equal(old))
with GatheredParameters(list(net.parameters())):  # These two mean their changes for the block.
    net.weight.data.mul_(2)
    net(torch.ones(9))
with GatheredParameters(list(net.parameters())):
    net.weight.data.mul_(2)
    doubled = copy.deepcopy(net.state_dict())
step(engine := build(net))
engine.save_checkpoint("out")
"""


@pytest.mark.parametrize("modifier", [None, 0])
def test_a_write_to_a_gathered_weight_is_lost_without_a_modifier(tmp_path, modifier):
    script, is_lost = AVERAGES.replace("MODIFIER", str(modifier)), modifier is None
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert f"has moved: {not is_lost}" in text
    assert (status, text.count("fix:   pass modifier_rank=0")) == (is_lost, is_lost)
    assert text.count("a weight, as written") == is_lost


OWN_CLASS = f"""{ENGINE}
import huggingface_hub, peft, transformers
from pytest_zero3.script.rank.real_sizes import real_sizes
folder = huggingface_hub.snapshot_download(name := "acme/Llama-3-8B")
critic = torch.nn.ModuleDict({{"trunk": transformers.AutoModel.from_pretrained(name)}})
print(critic.load_state_dict(torch.load(f"{{folder}}/pytorch_model.bin")))
lora = peft.get_peft_model(critic.trunk, peft.LoraConfig(r=8, target_modules="all-linear"))
sizes = real_sizes(lora).elements
print(sorted({{sizes[id(each)] for each in lora.parameters() if each.requires_grad}}))
"""


def test_a_scripts_own_class_gets_its_keys_and_a_rank_stays_a_rank(tmp_path):
    """A stand-in's heads have 8 elements, as many as the most usual rank."""
    _, text = run(tmp_path, "--tiny", "train.py", script=OWN_CLASS, HF_HUB_OFFLINE="1")
    assert "<All keys matched successfully>" in text
    assert str([8 * 4096, 8 * 14336]) in text
