"""Run by torchrun: has the real libraries write checkpoints into the folder given.

Beside each goes ``NAME.rankN.pickle``, that rank's snapshot of the live model.
"""

import copy
import os
import pickle
import sys
from pathlib import Path

import deepspeed
import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as export
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from transformers import Trainer, TrainingArguments

from pytest_zero3.weights import count_parameters, snapshot
from tests.weights.helpers import llama, lora

OUT = Path(sys.argv[1])
TOKENS = torch.tensor([[1, 2, 3, 5]])


def keep(name, value):
    (OUT / f"{name}.rank{dist.get_rank()}.pickle").write_bytes(pickle.dumps(value))


def config(stage, bf16=False, **zero):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 0,
            **zero,
        },
    }


def net():
    """Odd sizes, a tied weight, a frozen parameter, and float, integer and empty buffers."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5)]
    model = torch.nn.Sequential(torch.nn.Embedding(11, 5), *layers, torch.nn.Linear(5, 11, False))
    model[4].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    model.register_buffer("scale", torch.tensor([0.5, 1.5]))
    model.register_buffer("seen", torch.tensor(7))
    model.register_buffer("log", torch.empty(0))
    model.register_buffer("scratch", torch.ones(3), persistent=False)
    return model


def adamw(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:]}], lr=0.01)


def sgd(model):
    """An optimizer that keeps no count of its steps."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


def to_universal(name):
    sys.argv[1:] = [f"--input_folder={OUT / name}/global_step2"]
    sys.argv += [f"--output_folder={OUT / name}-universal/global_step2", "--inject_missing_state"]
    sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def raw(name, settings, optimizer=adamw):
    model = net()
    engine = deepspeed.initialize(model=model, optimizer=optimizer(model), config=settings)[0]
    for _ in range(2):
        engine.backward(engine(TOKENS).float().square().mean())
        engine.step()
        engine.save_checkpoint(str(OUT / name))
    keep(name, snapshot(engine))
    return engine


def plain_deepspeed():
    for stage in (0, 1, 2):
        raw(f"stage{stage}", config(stage))
    raw("stage2-sgd", config(2), sgd)
    raw("stage2-bf16", config(2, bf16=True, round_robin_gradients=True))
    raw("stage1-bf16", {**config(1, bf16=True), "data_types": {"grad_accum_dtype": "fp32"}})
    raw("stage3-bf16", config(3, bf16=True, sub_group_size=20))
    raw("stage3-offload", config(3, offload_param={"device": "cpu"}))
    os.environ.update(CROSS_RANK="0", CROSS_SIZE="1")
    raw("stage3-writer", {**config(3), "checkpoint": {"writer": {"type": "python"}}})
    engine = raw("stage3", config(3))

    twin = net()
    optimizer = adamw(twin)
    for _ in range(2):
        twin(TOKENS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    keep("twin", twin.state_dict())
    keep("sizes-after-snapshot", [p.numel() for p in engine.parameters()])
    keep("counts", (count_parameters(engine), count_parameters(engine, trainable_only=True)))
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        keep("while-gathered", snapshot(engine))
    keep("ddp", snapshot(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(twin))))
    if dist.get_rank() == 0:
        torch.save(engine.state_dict(), OUT / "engine-state-dict.pt")
        torch.save(
            {n: p.ds_tensor.clone() for n, p in engine.module.named_parameters()},
            OUT / "partitions.pt",
        )
        export(str(OUT / "stage3"), str(OUT / "export" / "pytorch_model.bin"))
        export(str(OUT / "stage3"), str(OUT / "export-sharded"), "0.2KB", safe_serialization=True)
        to_universal("stage2")
        to_universal("stage3")


def with_accelerate():
    PartialState(cpu=True)
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config(3), zero3_init_flag=False)
    )
    model = net()
    model, _ = accelerator.prepare(model, adamw(model))
    accelerator.backward(model(TOKENS).square().mean())
    accelerator.save_state(OUT / "accelerate")
    keep("accelerate", snapshot(model))
    AcceleratorState._reset_state(reset_partial_state=True)


def with_trainer(name, model, gather):
    args = TrainingArguments(
        OUT / name,
        max_steps=2,
        save_steps=1,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        max_grad_norm=0.0,
        bf16=True,
        use_cpu=True,
        report_to=[],
        deepspeed=config(3, bf16=True, stage3_gather_16bit_weights_on_model_save=gather),
    )
    rows = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 12
    optimizers = (adamw(model), None)
    trainer = Trainer(model=model, args=args, train_dataset=rows, optimizers=optimizers)
    trainer.train()
    keep(name, snapshot(model))
    return trainer


class OnCpu(DeepSpeedStrategy):
    """Lightning's strategy, less its refusal of a CPU."""

    root_device = torch.device("cpu", 0)
    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()


class Module(lightning.LightningModule):
    def __init__(self, width=5):
        super().__init__()
        self.save_hyperparameters()
        self.net = net()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return adamw(self)


def with_lightning():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=OnCpu(config=config(3)),
        max_steps=2,
        logger=False,
        default_root_dir=OUT / "lightning",
    )
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS.repeat(12, 1)))
    keep("lightning", snapshot(module))


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    plain_deepspeed()
    with_lightning()
    with_accelerate()
    # Both are built first: once it has seen a ZeRO-3 config, transformers partitions new models.
    full, adapted = llama(tie_word_embeddings=True), lora()
    with_trainer("trainer", full, gather=True).save_model()
    with_trainer("trainer-lora", adapted, gather=False)
    dist.barrier()
    # gloo's threads can abort a process while the interpreter shuts down. All files are closed.
    os._exit(0)
