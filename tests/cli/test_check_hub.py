"""``zero3 check org/name``, with the real client against a Hub on this machine's loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

from tests.weights.helpers import llama, lora, rewrite

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        root, path = self.server.root, self.path.partition("?")[0]
        if match := re.fullmatch(r"/api/models/(org/[\w-]+)(/revision/\w+)?", path):
            files = [file for file in (root / match[1]).rglob("*") if file.is_file()]
            siblings = [
                {"rfilename": str(file.relative_to(root / match[1])), "size": file.stat().st_size}
                for file in files
            ]
            listing = {"id": match[1], "sha": COMMIT, "siblings": siblings}
            return self.answer(json.dumps(listing).encode() if files else None)
        file = root / re.sub(r"/resolve/\w+", "", path).lstrip("/")
        content = file.read_bytes() if file.is_file() else None
        if content and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            content = content[int(part[1]) : int(part[2]) + 1]
        elif content and self.command == "GET":
            self.server.downloads.append(file.name)
        return self.answer(content)

    do_HEAD = do_GET

    def answer(self, content):
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
        self.end_headers()
        self.wfile.write(content if content and self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """One run of the command over every repository, as its imports take most of the time."""
    root = tmp_path_factory.mktemp("hub")
    org = root / "served" / "org"
    for name in ("whole", "lacking", "cut", "nested/final"):
        llama().save_pretrained(org / name)
    llama().save_pretrained(org / "sharded", max_shard_size="10KB")
    next((org / "sharded").glob("model-00002*")).unlink()
    rewrite(org / "lacking" / "model.safetensors", lambda state: state.pop("model.norm.weight"))
    os.truncate(file := org / "cut" / "model.safetensors", file.stat().st_size - 1000)
    llama().config.save_pretrained(org / "pickled")
    torch.save(llama().state_dict(), org / "pickled" / "pytorch_model.bin")
    llama().config.save_pretrained(org / "huge")
    (org / "huge" / "pytorch_model.bin").touch()
    os.truncate(org / "huge" / "pytorch_model.bin", 2 * 10**9)
    for name, layers in {"adapter": 2, "half-adapter": 1}.items():
        model = lora(llama(num_hidden_layers=layers))
        model.save_pretrained(org / name)
        base = {"base_model_name_or_path": "org/whole"}
        rewrite(org / name / "adapter_config.json", lambda config: config.update(base))  # noqa: B023

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.downloads = org.parent, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    names = [f"org/{each.name}" for each in org.iterdir()] + ["org/nested/final@v1", "org/absent"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(root / "home")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest_zero3", "check", "--json", "--strict", *names],
        env=own | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"},
        cwd=root,
        capture_output=True,
        text=True,
        check=False,
    )
    server.shutdown()
    server.server_close()
    results = {each["path"]: each for each in json.loads(done.stdout)["checkpoints"]}
    return SimpleNamespace(results=results, downloads=server.downloads)


@pytest.mark.parametrize(
    ("path", "codes"),
    [
        ("org/whole/model.safetensors", []),
        ("org/nested/final@v1/model.safetensors", []),
        ("org/pickled/pytorch_model.bin", []),
        ("org/adapter/adapter_model.safetensors", []),
        ("org/lacking/model.safetensors", ["missing-keys"]),
        ("org/cut/model.safetensors", ["damaged-file"]),
        ("org/sharded/model.safetensors.index.json", ["missing-file"]),
        ("org/half-adapter/adapter_model.safetensors", ["missing-keys"]),
    ],
)
def test_a_repository_is_judged(checked, path, codes):
    result = checked.results[path]
    assert result["verdict"] == ("broken" if codes else "sound")
    assert [each["code"] for each in result["findings"]] == codes
    assert all(each["path"].startswith("org/") for each in result["findings"])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("org/absent", "no such path, and the Hub did not give it"),
        ("org/nested", "such as org/nested/final"),
        ("org/huge", "run `hf download org/huge`"),
    ],
)
def test_a_repository_that_cannot_be_judged_says_why(checked, path, message):
    assert message in checked.results[path]["error"]


def test_no_safetensors_file_is_downloaded(checked):
    assert [name for name in checked.downloads if not name.endswith("json")] == [
        "pytorch_model.bin"
    ]
