"""A script that trains under many configs, and prints which end unlike plain torch.

Each model's parameters start with the name of its case, so a finding's keys tell the case.
"""

import copy
import os
import sys
from functools import partial

import deepspeed
import torch
from deepspeed import utils
from torch.utils.checkpoint import checkpoint

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STAGE, STEPS = int(sys.argv[1]), 3
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ZERO = {
    "offload": OFFLOAD,
    "buckets": {"reduce_bucket_size": 16, "sub_group_size": 16, "overlap_comm": True},
    "robin": {"round_robin_gradients": True},
    "scattered": {"contiguous_gradients": False},
}
CONFIG = {
    "accumulation": {"gradient_accumulation_steps": 4},
    "clipping": {"gradient_clipping": 0.1},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4}},
    "sums": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
}
EDITS = {
    "set": lambda each: utils.safe_set_full_grad(each, edit(utils.safe_get_full_grad(each))),
    "local": lambda each: utils.safe_set_local_grad(each, edit(utils.safe_get_local_grad(each))),
    "updated": lambda each: utils.safe_update_full_grad_vectorized([each], edit),
}


def edit(gradient, _=None):
    return gradient.abs() / 3


class Net(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.words = case.split("_")
        self.add_module(case, torch.nn.ModuleList(torch.nn.Linear(7, 7) for _ in range(3)))

    def forward(self, step, micro, rank):
        first, optional, last = next(self.children())
        seeded = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
        x, y = torch.randn(2, 2, 7, generator=seeded).to(first.bias.dtype)
        if "recomputed" in self.words:
            x, first = x.requires_grad_(), partial(checkpoint, first, use_reentrant=True)
        x = first(x).tanh()
        skips = {"unused": step == 1, "late": micro > 0}
        if not any(map(skips.get, self.words)):
            x = x + optional(x).tanh()
        if "reused" in self.words:
            x = first(x)
        return (last(x) - y).float().square().mean()


def flat(net):
    return torch.cat([each.detach().float().flatten() for each in net.parameters()])


def plain(net, micros):
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    for step in range(STEPS):
        optimizer.zero_grad()
        losses = [net(step, micro, rank) for micro in range(micros) for rank in range(SIZE)]
        torch.stack(losses).mean().backward()
        for each in net.parameters() if EDITS.keys() & net.words else ():
            each.grad = edit(each.grad)
        if "clipping" in net.words:
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    return flat(net)


def under_zero(net, micros):
    zero = {"stage": STAGE, "stage3_param_persistence_threshold": 7}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config["gradient_clipping"] = 0
    for word in net.words:
        zero |= ZERO.get(word, {})
        config |= CONFIG.get(word, {})
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    engine = deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]
    for step in range(STEPS):
        for micro in range(micros):
            if "own" in net.words:  # As Fabric's loop accumulates.
                engine.backward(engine(step, micro, RANK) / micros)
            else:
                engine.backward(engine(step, micro, RANK))
            for word in EDITS.keys() & net.words if micro == micros - 1 else ():
                for each in net.parameters():
                    EDITS[word](each)
            if "own" not in net.words or micro == micros - 1:
                engine.step()
    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        return flat(net)


for case in sys.argv[2:]:
    torch.manual_seed(0)
    net = Net(case)
    micros = 4 if {"accumulation", "own"} & set(net.words) else 1
    start, wanted = flat(net), plain(copy.deepcopy(net), micros)
    error = (under_zero(net, micros) - wanted).norm() / (wanted - start).norm()
    print(f"{case} ends {'like' if error < 0.05 else 'unlike'} plain torch ({error:.3f})")
