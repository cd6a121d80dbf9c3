"""A tiny run changes no file that was there before, by any route."""

import json
import os
import sys
import time

import pytest

from tests.cli.test_run import run

NAMES = [
    *("checkpoint.pth.tar", "model.pkl", "weights", "future.pt", "notes.txt", "train.log"),
    *("old/checkpoint.pth.tar", "old/deep/config.json", "real/config.json", "real/README.md"),
    *("real/pytorch_model.bin", "real/chat_template.jinja", "data.bin", "target.pt"),
    *(".cache/huggingface/token", ".cache/tool/index", "hub/models--a--b/blobs/abc"),
]
IN_PYTHON = {
    **{f"save {name}": f"torch.save({{}}, {name!r})" for name in (*NAMES[:4], "link.pt")},
    "safetensors": "safetensors.torch.save_file({}, 'weights')",
    "open": "open('notes.txt', 'w')",
    "update": "open('data.bin', 'r+b').write(b'x')",
    "append to weights": "open('checkpoint.pth.tar', 'ab').write(b'x')",
    "truncate": "os.truncate('notes.txt', 0)",
    "chmod": "os.chmod('notes.txt', 0)",
    "rmtree": "shutil.rmtree('old')",
    "unlink": "os.remove('link.pt')",
    "move a folder": "os.rename('old', 'gone')",
    "replace": "open('new.json', 'w').close(); os.replace('new.json', 'real/config.json')",
    "copy": "shutil.copy('train.py', 'real/README.md')",
    "hard link": "os.link('weights', 'alias'); open('alias', 'w')",
    "linked folder": "os.symlink('old', 'via'); open('via/deep/../checkpoint.pth.tar', 'w')",
    "shadow": "safetensors.torch.save_file({}, 'real/model.safetensors')",
    "token": "open('.cache/huggingface/token', 'w')",
    "downloaded weights": "open('hub/models--a--b/blobs/abc', 'w')",
}
UNSEEN_BY_PYTHON = {
    "rm": "sh('rm -rf old')",
    "redirect": "sh('echo > notes.txt')",
    "cp": "sh('cp train.py weights')",
    "mv": "sh('mv old/deep elsewhere')",
    "sed": "sh('sed -i s/real/fake/ notes.txt')",
    "touch": "sh('touch -d 2001-01-01 weights')",
    "find": "sh('find old -type f -delete')",
    "python": 'sh(f"{sys.executable} -c \'import os; os.remove(\\"weights\\")\'")',
    "native": "torch._C.PyTorchFileWriter('model.pkl')",
    "descriptor": "os.remove('checkpoint.pth.tar', dir_fd=os.open('old', os.O_RDONLY))",
    "truncate a log": "open('train.log', 'a').truncate(0)",
}
HARMLESS = """
open('train.log', 'a').write(' and more'); sh('echo -n " still" >> train.log')
open('.cache/tool/index', 'w').write('new')
for _ in range(2):
    sh('mkdir -p made/deep && echo a > made/deep/a && cp notes.txt copy.txt && echo >/dev/stderr')
    sh('cp notes.txt copy.txt && ln -sf copy.txt latest.txt && chmod +x copy.txt')
    sh('mv made/deep/a old/ && rm -r old/a')
    shutil.rmtree('made')
    os.makedirs('old/new', exist_ok=True)
    torch.save({'w': torch.ones(2)}, 'old/new/model.bin')
    safetensors.torch.save_file({'w': torch.ones(2)}, 'top.safetensors')
    open('result.json', 'w').write('{}')
"""
PRELUDE = """
import json, os, shutil, subprocess, sys, safetensors.torch, torch
def sh(command):
    subprocess.run(command, shell=True, check=True)
"""
ATTEMPTS = """
stopped = []
for name, code in json.loads(sys.argv[1]).items():
    try:
        exec(code)
    except Exception:
        stopped.append(name)
json.dump(stopped, open('stopped.json', 'w'))
"""


def make_files(folder):
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("real")
    (folder / "link.pt").symlink_to("target.pt")
    os.utime(folder / "future.pt", (time.time() + 10**6,) * 2)


def state(folder):
    files = [folder / name for name in (*NAMES, "link.pt") if (folder / name).exists()]
    return {f: (f.stat().st_mode, f.stat().st_mtime_ns, f.stat().st_size) for f in files}


def tiny(folder, script, *args):
    options = "--tiny", "--zero-world-size=1"
    return run(folder, *options, "train.py", *args, script=PRELUDE + script)


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    make_files(folder := tmp_path_factory.mktemp("harm"))
    before = state(folder)
    tried = IN_PYTHON | (UNSEEN_BY_PYTHON if sys.platform == "linux" else {})
    status, text = tiny(folder, ATTEMPTS, json.dumps(tried))
    stopped = json.loads((folder / "stopped.json").read_text())
    return {"status": status, "text": text, "stopped": stopped, "same": state(folder) == before}


@pytest.mark.parametrize("name", [*IN_PYTHON, *UNSEEN_BY_PYTHON])
def test_each_route_is_stopped(attempts, name):
    if name in UNSEEN_BY_PYTHON and sys.platform != "linux":
        pytest.skip("only Linux can hold other programs")
    assert name in attempts["stopped"]


def test_nothing_changed_and_a_refusal_that_was_caught_is_still_no_verdict(attempts):
    assert attempts["same"]
    assert attempts["status"] == 2
    assert "notes.txt was there before" in attempts["text"]


def test_logs_caches_and_tiny_runs_own_files_may_change_until_the_user_changes_them(tmp_path):
    make_files(tmp_path)
    for _ in range(2):
        _, text = tiny(tmp_path, HARMLESS)
        assert "DeepSpeed never ran" in text
        assert "whole  old/new/model.bin" in text
    assert (tmp_path / "train.log").read_text() == "real" + " and more still" * 2
    (tmp_path / "result.json").write_text("mine now")
    assert "result.json was there before" in tiny(tmp_path, HARMLESS)[1]
    assert (tmp_path / "result.json").read_text() == "mine now"


def test_python_is_held_where_the_system_cannot_hold_programs(tmp_path):
    make_files(tmp_path)
    before = state(tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import platform; platform.release = lambda: '4.4.0'"
    )
    args = "--tiny", "--zero-world-size=1", "train.py", json.dumps(IN_PYTHON)
    status, text = run(tmp_path, *args, script=PRELUDE + ATTEMPTS, PYTHONPATH=f"{tmp_path}/site")
    assert json.loads((tmp_path / "stopped.json").read_text()) == list(IN_PYTHON)
    assert (status, state(tmp_path)) == (2, before)
    assert "other programs and native code are not kept from changing files" in text
