"""No secret reaches a report that is meant to be pasted in public."""

import json
from pathlib import Path

import pytest

from tests.cli.test_run import run

SCRIPT = """
import json, os, sys, deepspeed, torch
DB_PASSWORD = "in-the-source"
config = json.load(open("ds.json"))
model = torch.nn.Linear(7, 5)
deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
said = [os.environ[name] for name in ("WANDB_KEY", "HF_TOKEN_WRITE")]
said += [os.environ["DATABASE"].split(":")[2].split("@")[0], DB_PASSWORD]
said += [config["mine"]["password"]]
raise ValueError(f"postgres://u:inmessage@db/x rejects {said} {sys.argv[1:]}")
"""
ARGUMENTS = [
    *("--wandb_key", "argone", "--secret_key=argtwo", "--password", "two words'"),
    *("https://a.invalid/b?sv=1&sig=urlsig%2B&x=1", "hub.token=dotted", "--max_tokens", "5"),
]
CONFIG = {"secret_key": "confone", "password": 'p@ss!#"wo rd', "url": "s3://user:confurl@bucket"}
ENVIRONMENT = {
    "WANDB_KEY": "envone",
    "HF_TOKEN_WRITE": "envtwo",
    "DATABASE": "postgres://u:envurl@db/x",
}


def test_a_report_has_no_secret_from_the_arguments_config_environment_or_output(tmp_path):
    zero = {"stage": 2, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "mine": CONFIG}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    options = "--report=report.md", "--zero-world-size=1", "train.py"
    assert run(tmp_path, *options, *ARGUMENTS, script=SCRIPT, **ENVIRONMENT)[0] == 1
    report = (tmp_path / "report.md").read_text()
    secrets = "argone argtwo words urlsig dotted confone p@ss confurl envone envtwo envurl"
    assert [s for s in [*secrets.split(), "inmessage", "in-the-source"] if s in report] == []
    for kept in ("--max_tokens 5", "ValueError: postgres://u:***@db/x", '"reduce_bucket_size"'):
        assert kept in report


@pytest.fixture
def scrub(monkeypatch):
    from pytest_zero3.output.secrets import Scrubber

    monkeypatch.setenv("MY_SERVICE_TOKEN", "open-sesame-1")
    return Scrubber()


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (f"login('hf_{'a' * 30}')", "login('***')"),
        ("train.py --hub-token abc --max_tokens 5", "train.py --hub-token *** --max_tokens 5"),
        ('"api_key": "0123456789abcdef"', '"api_key": "***"'),
        ("wandb.login(key='a b'), accessToken: x1;", "wandb.login(key='***'), accessToken: ***;"),
        ("os.environ['AWS_SECRET'] = 'a/b'", "os.environ['AWS_SECRET'] = '***'"),
        ("redis://:p@ss/w0rd@host:6379", "redis://:***@host:6379"),
        ("Authorization: Basic dXNlcjpwYXNz", "Authorization: ***"),
        ("curl -u me:sesame x", "curl -u *** x"),
        ("it said open-\x1b[1msesame-1", "it said ***"),
        (f"bad key {'0123456789abcdef' * 2}01234567", "bad key ***"),
        ("/home/ann/run/ds.json /Users/bo/x C:\\Users\\cy\\x", "~/run/ds.json ~/x ~\\x"),
        (f"{Path.home()}/.cache/x", "~/.cache/x"),
    ],
)
def test_what_is_taken_out(scrub, text, clean):
    assert scrub(text) == clean


@pytest.mark.parametrize(
    "text",
    [
        "embed_tokens.weight pad_token_id=151643 --eos_token '<|im_end|>' num_key_value_heads: 8",
        "keys:  attention.self.key.weight: [0]",
        "meta-llama/Meta-Llama-3.1-8B-Instruct Qwen2_5_VLForConditionalGeneration",
        "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt stage3_gather_16bit_weights_on_model_save",
        f"peft @ git+https://github.com/huggingface/peft@{'0123456789abcdef' * 2}01234567",
        "KeyError: 'lm_head.weight' use_auth_token=True",
        "key = prefix + name; state[key] = gather(value)",
    ],
)
def test_what_a_maintainer_needs_stays(scrub, text):
    assert scrub(text) == text
