import subprocess
import sys

from pytest_zero3.stacks.cache import Cache

BUILD = """
import pathlib, sys
from pytest_zero3.stacks.cache import Cache

def make(draft):
    (draft / "half").touch()
    print(flush=True)
    sys.stdin.read()

with Cache(pathlib.Path(sys.argv[1])) as cache:
    cache.entry("envs", "key", make)
"""


def test_the_draft_of_a_killed_build_is_cleared_and_that_of_a_running_one_is_not(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUILD, tmp_path], **pipes) as build:
        build.stdout.readline()
        with Cache(tmp_path):
            assert list(tmp_path.rglob("half"))
        build.kill()
    with Cache(tmp_path):
        assert not list(tmp_path.rglob("half"))
