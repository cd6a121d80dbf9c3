"""Helpers for the tests that run scripts in real worlds."""

import re

#: A small engine at stage 3, and a function for one step.
ENGINE = """
import copy, os, tempfile, deepspeed, torch

def build(net, **zero):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **zero}}
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=0.01)
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]

def step(engine):
    engine.backward(engine(torch.randn(2, 9)).square().sum())
    engine.step()

GatheredParameters = deepspeed.zero.GatheredParameters
RANK = int(os.environ["RANK"])
"""


def entries(text, name):
    """The state and the remarks of each set of weights of this name in ``zero3 run``'s output."""
    pattern = rf"(?m)^  (whole|BROKEN|unread) +\S*{re.escape(name)}\b.*\n((?: {{9}}.*\n)*)"
    return re.findall(pattern, text)


def finding_in(text, name):
    """The findings that name this file first."""
    pattern = rf"(?m)^  (?:error|warning) .*\n    in: +\S*{re.escape(name)}.*\n(?:    .*\n)*"
    return "".join(re.findall(pattern, text))
