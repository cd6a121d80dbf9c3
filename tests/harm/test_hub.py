"""A tiny run changes nothing on the Hub. The Hub here is a mock on loopback."""

import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_zero3.stacks import files
from tests.cli.test_run import run

#: These do nothing, and the script goes on.
SKIPPED = {
    "login": "hub.login('hf_' + 'x' * 34)",
    "create_repo": "assert hub.create_repo('me/real').repo_id == 'me/real'",
    "create_commit": "hub.create_commit('me/real', [hub.CommitOperationDelete('a')], commit_message='m')",  # noqa: E501
    "upload_file": "hub.upload_file(path_or_fileobj=b'x', path_in_repo='a', repo_id='me/real')",
    "upload_folder": "hub.HfApi().upload_folder(folder_path='repo', repo_id='me/real')",
    "delete_repo": "hub.delete_repo('me/real')",
    "create_tag": "hub.create_tag('me/real', tag='v1')",
    "transformers": "transformers.GPT2Config().push_to_hub('me/pushed')",
    "save_pretrained": "transformers.GPT2Config().save_pretrained('out', push_to_hub=True)",
    "datasets": "datasets.Dataset.from_dict({'a': [1]}).push_to_hub('me/data')",
    "read": "assert hub.model_info('me/real').id == 'me/real'",
    "read in a program": "python('import huggingface_hub as h; h.model_info(\"me/real\")')",
}
REFUSED = {
    "a rare method": "hub.HfApi().super_squash_history('me/real', branch='main')",
    "its session": "hub.get_session().post(URL, json={})",
    "urllib": "urllib.request.urlopen(URL, b'{}')",
    "asyncio": "asyncio.run(post())",
    "another endpoint": "hub.HfApi(endpoint=OTHER).super_squash_history('me/real', branch='main')",
    "a Python program": "python('import huggingface_hub as h; h.delete_repo(\"me/real\")')",
    "git": "sh(['git', '-C', 'repo', 'push', ENDPOINT + '/me/real', 'HEAD:refs/heads/main'])",
}
if sys.platform == "linux":
    REFUSED["an isolated Python"] = (
        "python(f'import urllib.request as r; r.urlopen({URL!r}, b\"\")', '-I')"
    )
    if shutil.which("curl"):
        REFUSED["curl"] = "sh(['curl', '-sS', '-X', 'DELETE', URL])"

SCRIPT = """
import asyncio, json, os, subprocess, sys, traceback, urllib.request
import datasets, huggingface_hub as hub, transformers

ENDPOINT = os.environ["HF_ENDPOINT"]
OTHER, URL = ENDPOINT.replace("127.0.0.1", "localhost"), f"{ENDPOINT}/api/repos/create"

def sh(command):
    subprocess.run(command, check=True)

def python(code, *options):
    sh([sys.executable, *options, "-c", code])

async def post():
    import aiohttp
    async with aiohttp.ClientSession() as session:
        await session.post(URL, json={})

sh(["git", "init", "-q", "repo"])
sh("git -C repo -c user.name=a -c user.email=a@a.invalid commit -q --allow-empty -m a".split())
raised = []
for name, code in json.loads(sys.argv[1]).items():
    try:
        exec(code)
    except Exception:
        traceback.print_exc()
        raised.append(name)
json.dump(raised, open("raised.json", "w"))
"""


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")
        known = self.command != "GET" or self.path.startswith("/api/models/me/real")
        body = json.dumps({"id": "me/real", "url": f"{self.server.url}/me/real"}).encode()
        self.send_response(200 if known and self.command != "HEAD" else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


DATED = [stack.name for stack in files.choose(None, [])]
#: Each takes most of a minute, so CI tries the installed versions, and the nightly run all.
STACKS = DATED if os.environ.get("TEST_ALL_STACKS") else ["installed"]


@pytest.mark.parametrize("stack", STACKS)
def test_no_route_writes_to_the_hub(tmp_path, hub, stack):
    status, text = run(
        *(tmp_path, "--tiny", "--zero-world-size=1"),
        *([f"--stack={stack}"] if stack in DATED else []),
        *("train.py", json.dumps(SKIPPED | REFUSED)),
        script=SCRIPT,
        HF_ENDPOINT=hub.url,
        HF_HOME=str(tmp_path / "home"),
        HF_TOKEN="hf_" + "x" * 34,
        HF_HUB_OFFLINE="0",
        no_proxy="127.0.0.1,localhost",
    )
    reads = ("GET ", "HEAD ", "POST /api/validate-yaml")
    assert [each for each in hub.seen if not each.startswith(reads) or "receive-pack" in each] == []
    assert hub.seen.count("GET /api/models/me/real") >= 2
    assert json.loads((tmp_path / "raised.json").read_text()) == list(REFUSED)
    assert status == 2
    assert "nothing is uploaded" in text
    assert "POST /api/repos/create was not sent" in text
    assert not (tmp_path / "home" / "token").exists()
