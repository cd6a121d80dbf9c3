"""``zero3 run`` on real worlds. The examples that need an old stack are in examples/."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from pytest_zero3.cli import main
from tests.nightly import nightly

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, *args, script=None, **env):
    if script:
        (folder / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "pytest_zero3", "run", "--zero-device=cpu", *map(str, args)]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout


@nightly
def test_lora_looks_empty_at_stage_3_alone(tmp_path):
    folder = EXAMPLES / "lora-looks-empty"
    status, text = run(
        *(tmp_path, "--tiny", "--config", folder / "accelerate.yaml", "--zero-stage=2,3"),
        *("--model=Qwen/Qwen2.5-1.5B-Instruct=qwen2", "--report=report.md"),
        *(folder / "train.py", ".", "--hub-token", "open-sesame"),
        HF_HUB_OFFLINE="1",
    )
    assert status == 1
    assert "shapes: {(0,)}" in text
    assert text.endswith(
        "stage 2, 2 ranks  sound: all that was saved is whole\n"
        "stage 3, 2 ranks  fault: 1 of 1 saved sets of weights broken\n"
    )
    report = (tmp_path / "report.md").read_text()
    for part in ("zero3 run --config", "[empty-tensors]", "torch.save(lora", '"stage": 3', "peft "):
        assert part in report
    assert "open-sesame" not in report
    assert f"{Path.home()}/" not in report


@nightly
def test_fabric_counts_zero_and_saves_whole(tmp_path):
    status, text = run(tmp_path, "--tiny", EXAMPLES / "fabric-counts-zero" / "train.py", ".")
    assert status == 0
    assert "counted: 0\n[rank 0] really: 66112" in text
    assert "Lightning gets accelerator='cpu' in place of 'cuda'" in text


@nightly
def test_gpt2_loses_a_key_and_its_weights_are_never_fetched(tmp_path):
    folder = EXAMPLES / "gpt2-keys-missing"
    status, text = run(
        *(tmp_path, "--tiny", "--config", folder / "ds_config.json", folder / "train.py", "."),
        HF_HUB_CACHE=str(tmp_path / "hub"),
        HF_HUB_OFFLINE="0",  # tests/weights turns it on for the whole session
    )
    assert status == 1
    assert "keys:  lm_head.weight" in text
    assert "train.py:30: torch.save(weights" in text
    assert "ds_config.json stands in for ds_config.json, which does not exist" in text
    assert 0 < max(file.stat().st_size for file in (tmp_path / "hub").rglob("*")) < 5_000_000


@nightly
def test_a_trainer_with_its_own_config_and_the_files_that_it_saved(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "big" / "config.json").write_text(
        json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]})
    )
    (tmp_path / "big" / "model.safetensors").write_text("13 GB of real weights")
    (tmp_path / "other.json").write_text('{"zero_optimization": {"stage": 1}}')
    (tmp_path / "own.json").write_text(
        """{"train_batch_size": 512, "train_micro_batch_size_per_gpu": 8,  // for 64 GPUs
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": true,
                              "offload_optimizer": {"device": "cpu"}},}"""
    )
    script = """
        import torch, transformers as tf
        args = tf.TrainingArguments("out", deepspeed="own.json", fp16=True, push_to_hub=True)
        model = tf.AutoModelForCausalLM.from_pretrained("big")
        rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(2000))] * 9999
        trainer = tf.Trainer(model, args, train_dataset=rows)
        trainer.train()
        trainer.save_model("out/final")
        torch.distributed.barrier()
        from pytest_zero3 import assert_same_weights
        assert_same_weights("out/final", tf.AutoModelForCausalLM.from_pretrained("out/final"))
        trainer.save_model("big")
    """
    status, text = run(tmp_path, "--tiny", "--config=other.json", "train.py", script=script)
    assert status == 2
    assert "big/config.json was there before, and this tiny run would replace" in text
    assert (tmp_path / "big" / "model.safetensors").read_text() == "13 GB of real weights"
    assert "hidden_size" not in (tmp_path / "big" / "config.json").read_text()
    assert "the script passes a config of its own" in text
    assert "whole  out/checkpoint-3/global_step3" in text
    assert "whole  out/final/model.safetensors" in text
    assert "out/final is a random" not in text


@nightly
def test_lightning_trainer_and_other_gpu_habits(tmp_path):
    script = """
        import lightning as L, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        for moved in (torch.ones(1).to(0), torch.ones(1, device="cuda:1"), torch.ones(1).cuda()):
            assert moved.device.type == "cpu"
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.nn.Linear(2, 2).cuda()(torch.ones(2)).dtype == torch.bfloat16

        class Net(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(7, 5)
            def training_step(self, batch):
                return self.layer(batch.to("cuda")).sum()
            def configure_optimizers(self):
                from deepspeed.ops.adam import DeepSpeedCPUAdam
                return DeepSpeedCPUAdam(self.parameters())

        saver = ModelCheckpoint("out", every_n_train_steps=5000)
        trainer = L.Trainer(accelerator="gpu", devices=[0, 1, 2, 3], num_nodes=4, logger=False,
                            strategy="deepspeed_stage_3_offload", callbacks=[saver])
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(99999, 7), pin_memory=True))
    """
    status, text = run(tmp_path, "--tiny", "train.py", script=script)
    assert status == 0
    assert "whole  out/epoch=0-step=3.ckpt/checkpoint" in text


@nightly
def test_plain_deepspeed_with_its_own_arguments_and_zero_init(tmp_path):
    (tmp_path / "ds.json").write_text(
        """{"train_batch_size": "auto", "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": true}}"""
    )
    script = """
        import argparse, deepspeed, os, torch
        parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
        parser.add_argument("--local_rank", type=int, default=-1)
        args = parser.parse_args()
        assert args.local_rank == int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("nccl", device_id=torch.device(args.local_rank))
        with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config):
            model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.BatchNorm1d(5))
        engine, *_ = deepspeed.initialize(args, model, model_parameters=model.parameters())
        engine.backward(engine(torch.randn(4, 7).to(args.local_rank)).sum())
        engine.step()
        engine.save_16bit_model("out")
        if args.local_rank == 0:
            torch.save({k: v.data for k, v in model.named_parameters()}, "out/parameters.pt")
            torch.save(model[0].state_dict(), "out/part.pt")
        torch.distributed.barrier()
    """
    args = "--tiny", "--zero-stage=2", "train.py", "--deepspeed_config=ds.json"
    status, text = run(tmp_path, *args, script=script)
    assert status == 1
    assert "zero.Init is off" in text
    for line in ("whole  out/pytorch_model.bin", "whole  out/part.pt", "BROKEN out/parameters.pt"):
        assert line in text
    assert "1.running_mean" in text


def test_each_run_has_its_own_output_and_what_was_there_stays(tmp_path):
    torch.save({"w": torch.ones(0)}, tmp_path / "old.pt")
    (tmp_path / "out-zero2-ws1").mkdir()
    script = """
        import os, subprocess, sys, torch
        os.mkdir("out.tmp")
        torch.save({"w": torch.ones(0), "b": torch.ones(2)}, "out.tmp/weights.tar")
        os.rename("out.tmp", "out")
        subprocess.run(["cp", "old.pt", "out/copy.pt"], check=True)
    """
    status, text = run(
        tmp_path, "--zero-stage=2,3", "--zero-world-size=1", "train.py", script=script
    )
    assert status == 1
    assert "BROKEN out-zero2-ws1-2/weights.tar (2 tensors)\n         written by train.py:4" in text
    assert "BROKEN out-zero3-ws1/copy.pt (1 tensor)\n         written by train.py:6" in text
    assert "old.pt (" not in text
    assert not list((tmp_path / "out-zero2-ws1").iterdir())


@pytest.mark.parametrize(
    ("script", "expected", "words"),
    [
        (
            "import sys; print(sys.argv[1:])",
            2,
            ["['--tiny', '--zero', '--', '-v']", "nothing was saved"],
        ),
        ("import nonesuch", 2, ["could not be run"]),
        ("import argparse; argparse.ArgumentParser().parse_args()", 2, ["could not be run"]),
        (
            "import os; 1 / (1 - int(os.environ['RANK']))",
            2,
            ["rank 1 raised Zero", "ZeRO never ran"],
        ),
        ("net = my_network()", 2, ["code that the poster left out", "could not be run"]),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", 2, ["memory runs out"]),
        ("import os, signal; os.kill(os.getppid(), signal.SIGKILL)", 2, ["could not be run"]),
        (
            "import pytest_zero3.script.rank.writes as w; w._path = None; open('x', 'w')",
            2,
            ["zero3 itself crashed", "writes.py"],
        ),
        ("import time\ntime.sleep(99)", 2, ["train.py:2", "ZeRO never ran"]),
    ],
)
def test_endings(tmp_path, script, expected, words):
    own = "--tiny", "--zero", "--", "-v"
    status, text = run(tmp_path, "--zero-timeout=3", "train.py", *own, script=script)
    assert status == expected
    assert all(part in text for part in words)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name a script"),
        (["xtuner", "train", "a.yaml"], "xtuner: no such file; give a Python script, or"),
        (["--tiny", "--data=x=absent.json", "train.py"], "neither a file nor a form"),
        (["--data=chat", "train.py"], "add --tiny"),
        (["--config=none.json", "train.py"], "none.json: No such file"),
        (["--zero-stage=4", "train.py"], "--zero-stage: '4' is not a ZeRO stage"),
        (["--tiny", "--model=llama", "train.py"], "write NAME=MODEL_TYPE"),
        (["--model=a=llama", "train.py"], "add --tiny"),
        (["--report=train.py", "train.py"], "is an input"),
    ],
)
def test_misuse(tmp_path, monkeypatch, capsys, args, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert main(["run", *args]) == 2
    assert cause in capsys.readouterr().err
