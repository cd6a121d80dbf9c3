"""Fabric builds a model already sharded, and a plain count of its parameters comes to nothing."""

import sys

import lightning
import torch
from torch import nn

fabric = lightning.Fabric(
    accelerator="cuda", devices=8, strategy="deepspeed_stage_3", precision="bf16-mixed"
)
fabric.launch()
with fabric.init_module():
    net = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
fabric.print("counted:", sum(parameter.numel() for parameter in net.parameters()))
fabric.print("really:", sum(parameter.ds_numel for parameter in net.parameters()))

batch = torch.randn(4, 64, device="cuda")
fabric.backward(nn.functional.mse_loss(net(batch), batch))
optimizer.step()
fabric.save(f"{sys.argv[1]}/last.ckpt", {"net": net, "optimizer": optimizer})
