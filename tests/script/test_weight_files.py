"""A script loads a file of weights that only its poster has."""

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE

NET = f"{ENGINE}import safetensors.torch\nnet = torch.nn.Linear(9, 9)\n"
ARGS = "--tiny", "--narrow=0", "--zero-stage=3", "--checks-itself", "train.py"
READS = [
    "torch.load('/acme/best.pt', map_location='cpu')['state_dict']",
    "{k[7:]: v for k, v in safetensors.torch.load_file('best.safetensors').items()}",
]


@nightly
@pytest.mark.parametrize("read", READS, ids=["under_a_key", "renamed"])
@pytest.mark.parametrize("is_late", [False, True])
def test_it_loads_until_the_module_is_partitioned(tmp_path, read, is_late):
    lines = [f"net.load_state_dict({read})", "engine = build(net)"][:: -1 if is_late else 1]
    status, text = run(tmp_path, *ARGS, script=NET + "\n".join([*lines, "step(engine)"]))
    assert "does not exist, and is taken to hold whole weights" in text
    assert (status, "ZeRO-3 has already partitioned" in text) == (is_late, is_late)


@nightly
@pytest.mark.parametrize(
    "code",
    [
        "step(build(net))\nnet.load_state_dict(torch.load('best.pt'))",
        "os.makedirs('out', exist_ok=True)\nnet.load_state_dict(torch.load('out/best.pt'))",
        "rows = torch.load('rows.pt')",
        "try:\n    net.load_state_dict(torch.load('best.pt'))\nexcept OSError:\n    raise",
    ],
    ids=["after_a_step", "in_a_folder_that_is_here", "no_weights", "caught"],
)
def test_a_file_that_may_not_be_the_posters_weights_stays_missing(tmp_path, code):
    status, text = run(tmp_path, *ARGS, script=NET + code)
    assert (status > 0, "raised FileNotFoundError" in text) == (True, True)
