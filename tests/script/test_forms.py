"""The many forms in which scripts save weights, and the things that only look like them."""

import re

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
