"""Scripts that train diffusers' models, with neither the pipeline nor the images at hand."""

import json

import pytest

from pytest_zero3.tiny.pipelines import PIPELINES
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import entries

pytestmark = nightly

START = """
import argparse, copy, os, accelerate, deepspeed, diffusers, peft, torch, transformers
NAME = "acme/stable-diffusion-v1-5"
accelerator = accelerate.Accelerator()
accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
unet = diffusers.UNet2DConditionModel.from_pretrained(NAME, subfolder="unet", variant="fp16")

def train(dtype=torch.bfloat16):
    trained = [each for each in unet.parameters() if each.requires_grad]
    model, _ = accelerator.prepare(unet, torch.optim.AdamW(trained, lr=0.01))
    for _ in range(2):
        latents, text = torch.randn(1, 4, 8, 8).to(dtype), torch.randn(1, 5, 40).bfloat16()
        accelerator.backward(model(latents, 1, text).sample.square().mean())
"""
LORA = f"""{START}
unet.requires_grad_(False)
unet.add_adapter(peft.LoraConfig(r=RANK, target_modules=["to_q", "to_v"]))
early = copy.deepcopy(peft.get_peft_model_state_dict(unet))
train()
with deepspeed.zero.GatheredParameters(list(unet.parameters()), enabled=GATHERS):
    state = peft.get_peft_model_state_dict(unet)
    if accelerator.is_main_process:
        layers = diffusers.utils.convert_state_dict_to_diffusers(SAVED)
        diffusers.StableDiffusionPipeline.save_lora_weights("out", layers)
"""


def launch(folder, script, *words, stage=3, more=(), **env):
    zero = {"stage": stage}
    config = {"zero_optimization": zero, "bf16": {"enabled": True}}
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    (folder / "ds.json").write_text(json.dumps(config))
    options = ["--tiny", "--narrow=0", "--with=diffusers==0.44.0", *more]
    launcher = ["accelerate", "launch", "--use_deepspeed", "--deepspeed_config_file=ds.json"]
    command = [*launcher, "--zero3_init_flag=false", "--num_processes=2", "train.py", *words]
    return run(folder, *options, *command, script=script, HF_HUB_OFFLINE="1", **env)


@pytest.mark.parametrize(
    ("rank", "gathers", "saved", "code"),
    [
        (128, True, "state", None),
        # In the real UNet, only the widest matrices of this rank are partitioned.
        (128, False, "state", "empty-tensors"),
        (4, True, "{k: v.bfloat16() for k, v in early.items()}", "stale-values"),
        (4, True, "{k: v for k, v in state.items() if 'to_v' not in k}", "missing-keys"),
    ],
)
def test_a_file_of_lora_weights_is_held_to_the_live_adapter(tmp_path, rank, gathers, saved, code):
    script = LORA.replace("RANK", str(rank)).replace("GATHERS", str(gathers))
    status, text = launch(tmp_path, script.replace("SAVED", saved))
    [(state, remarks)] = entries(text, "pytorch_lora_weights")
    assert (status, state) == ((1, "BROKEN") if code else (0, "whole"))
    assert f"[{code}]" in text if code else "it equals the live weights" in remarks


def test_an_adapter_that_is_small_in_the_real_model_stays_whole(tmp_path):
    script = LORA.replace("RANK", "4").replace("GATHERS", "False").replace("SAVED", "state")
    status, text = launch(tmp_path, script)
    assert status == 0
    assert text.endswith("though with larger weights it would not be\n")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_pipeline_that_rank_0_saves_by_itself_is_whole_only_below_stage_3(tmp_path, stage):
    script = f"""{START}
train()
transformers.integrations.unset_hf_deepspeed_config()
if accelerator.is_main_process:
    diffusers.DiffusionPipeline.from_pretrained(NAME, unet=unet).save_pretrained("out")
"""
    status, text = launch(tmp_path, script, stage=stage)
    assert status == (stage == 3)
    assert entries(text, "unet")[0][0] == ("BROKEN" if stage == 3 else "whole")
    assert entries(text, "vae")[0][0] == "whole"


def test_an_input_in_fp32_fails_for_want_of_autocast(tmp_path):
    status, text = launch(tmp_path, f"{START}\ntrain(torch.float32)", stage=2)
    assert status == 1
    assert "cause: accelerate runs a prepared model under autocast" in text
    fixed = f"""{START}
with torch.autocast(accelerator.device.type, dtype=torch.bfloat16):
    train(torch.float32)
"""
    assert launch(tmp_path, fixed, stage=2, more=["--checks-itself"])[0] == 0


def test_every_pipeline_makes_an_image(tmp_path):
    script = f"""{START}
for number, cls in enumerate({[each.cls for each in PIPELINES]}):
    pipeline = getattr(diffusers, cls).from_pretrained(f"acme/model-{{number}}")
    made = pipeline(prompt="a dog", height=1024, num_inference_steps=50, output_type="np")[0]
    print(type(pipeline).__name__, "makes", made.shape[-3:])
"""
    _, text = launch(tmp_path, script, stage=2, more=["--with=torchvision==0.28.0"])
    assert [each.cls for each in PIPELINES if f"{each.cls} makes (64, 64, 3)" not in text] == []


def test_a_pipeline_at_hand_keeps_its_own_settings(tmp_path):
    configs = {
        "model_index.json": {"_class_name": "StableDiffusionXLImg2ImgPipeline"},
        "vae/config.json": {"_class_name": "AutoencoderKL", "scaling_factor": 0.25},
        "scheduler/scheduler_config.json": {"_class_name": "PNDMScheduler", "beta_end": 0.125},
    }
    for name, values in configs.items():
        (file := tmp_path / "flux-like" / name).parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(values))
    script = f"""{START}
made = diffusers.DiffusionPipeline.from_pretrained("flux-like")
print("got", type(made).__name__, type(made.scheduler).__name__, made.scheduler.config.beta_end,
      made.vae.config.scaling_factor)
print("by its file", diffusers.AutoencoderKL.load_config("flux-like/vae/config.json").keys())
print("chosen", type(diffusers.DiffusionPipeline.from_pretrained("acme/a")).__name__)
diffusers.DiffusionPipeline.from_pretrained("acme/b")
"""
    status, text = launch(
        tmp_path, script, stage=2, more=["--model=acme/a=flux", "--model=acme/b=llama"]
    )
    assert "got StableDiffusionXLImg2ImgPipeline PNDMScheduler 0.125 0.25" in text
    assert "by its file dict_keys(['_class_name', 'scaling_factor'])" in text
    assert "chosen FluxPipeline" in text
    assert (status, "that is a pipeline, so give one of" in text) == (2, True)


def test_images_stand_in_for_folders_data_sets_and_samples(tmp_path):
    script = f"""{START}
import datasets, PIL.Image
parser = argparse.ArgumentParser()
for name in "instance_data_dir class_data_dir edit_image_column validation_image".split():
    parser.add_argument(f"--{{name}}")
parser.add_argument("--enable_xformers_memory_efficient_attention", action="store_true")
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--resolution", type=int, default=1024)
parser.add_argument("--max_train_steps", type=int)
args = parser.parse_args()
assert not args.enable_xformers_memory_efficient_attention
unet.enable_xformers_memory_efficient_attention()
files = [os.path.join(args.instance_data_dir, each) for each in os.listdir(args.instance_data_dir)]
row = datasets.load_dataset("acme/pictures")["train"][0]
images = [*map(PIL.Image.open, [*files, args.validation_image]), row["image"], row["edited"]]
print("got", len(images), {{each.size for each in images}}, os.listdir(args.class_data_dir),
      args.resolution, args.max_train_steps, args.resume_from_checkpoint)
"""
    words = ["--instance_data_dir=dog", "--class_data_dir=dogs", "--edit_image_column=edited"]
    words += ["--validation_image=a.png", "--resume_from_checkpoint=latest"]
    words += ["--enable_xformers_memory_efficient_attention"]
    assert "got 11 {(64, 64)} [] 64 3 checkpoint-1" in launch(tmp_path, script, *words)[1]


@pytest.mark.parametrize("first", ["", "transformers.integrations.unset_hf_deepspeed_config()"])
def test_a_text_encoder_is_partitioned_whatever_the_flag_says(tmp_path, first):
    script = f"""{START}
{first}
encoder = transformers.CLIPTextModel.from_pretrained(NAME, subfolder="text_encoder")
train()
encoder(torch.tensor([[5, 6]]))
"""
    status, text = launch(tmp_path, script, more=["--checks-itself"])
    assert (status, "although zero3_init_flag is off" in text) == (not first, not first)
    assert "acme/stable-diffusion-v1-5/text_encoder is a random CLIPTextModel" in text


@pytest.mark.parametrize("is_chance", [True, False])
def test_ranks_that_load_a_pipelines_parts_in_different_orders_are_told_why(tmp_path, is_chance):
    script = f"""{START}
cls = diffusers.StableDiffusionXLPipeline
in_set_order = cls.extract_init_dict

def by_rank(*args, **kwargs):
    parts, *rest = in_set_order(*args, **kwargs)
    return dict(sorted(parts.items(), reverse=accelerator.is_main_process)), *rest

if {is_chance}:
    cls.extract_init_dict = by_rank
cls.from_pretrained("acme/sdxl")
"""
    status, text = launch(tmp_path, script, PYTHONHASHSEED="0")
    assert (status, "start every rank with PYTHONHASHSEED=0" in text) == (is_chance, is_chance)


def test_a_script_on_text_gets_no_images_because_a_library_imports_diffusers(tmp_path):
    script = """
import datasets
__import__("diffusers")
print("got", datasets.load_dataset("acme/texts")["train"].column_names)
"""
    assert "got ['text']" in launch(tmp_path, script)[1]
