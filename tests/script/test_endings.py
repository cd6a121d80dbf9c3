"""A twin's texts end at lengths of their own, so that ranks finish generating apart."""

import re

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE

SCRIPT = f"""{ENGINE}
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
build(model, stage3_param_persistence_threshold=0)
def length(first, **options):
    ids = torch.tensor([[first, 9, 8]])
    options |= dict(max_new_tokens=90, synced_gpus=sys.argv[1] == "synced")
    return model.generate(ids, **options).shape[1] - 3
lengths = length(20), length(30 + RANK), length(20, min_new_tokens=90)
open(f"{{RANK}}.txt", "w").write(str(lengths))
torch.distributed.barrier()
"""


def generate(folder, manner):
    words = "--tiny", "--narrow=0", "--checks-itself", "train.py", manner
    return run(folder, *words, script=SCRIPT, HF_HUB_OFFLINE="1")


def test_equal_prompts_end_together_and_others_apart(tmp_path):
    assert generate(tmp_path, "synced")[0] == 0
    lengths = (re.findall(r"\d+", (tmp_path / f"{rank}.txt").read_text()) for rank in (0, 1))
    equal, unlike, held = map(set, zip(*lengths, strict=True))
    assert (len(equal), "90" in equal, len(unlike), held) == (1, False, 2, {"90"})


@nightly
def test_a_rank_that_stops_early_leaves_the_other_alone(tmp_path):
    status, text = generate(tmp_path, "apart")
    assert (status, "fix:   pass synced_gpus=True" in text) == (1, True)
