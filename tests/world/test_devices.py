"""Selection and leasing, against described GPUs."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from pytest_zero3 import Zero3Error
from pytest_zero3.world.devices import Gpu, choose_device, lease, name_gpus
from pytest_zero3.world.worker.forking import cuda_problem

THREE = name_gpus(["a", "b", "c"], None)


def test_visible_devices_name_the_gpus():
    assert [gpu.name for gpu in THREE] == ["0", "1", "2"]
    assert name_gpus(["x", "y"], "5, GPU-y,-1") == [Gpu("5", "x"), Gpu("GPU-y", "y")]


@pytest.mark.parametrize(
    ("asked", "ranks", "device"),
    [("auto", 3, "cuda"), ("auto", 4, "cpu"), ("cpu", 1, "cpu"), ("cuda", 2, "cuda")],
)
def test_cuda_needs_a_gpu_per_rank(asked, ranks, device):
    assert choose_device(asked, ranks, THREE) == device


def test_too_few_gpus_are_named():
    with pytest.raises(Zero3Error, match="each of 4 ranks, and torch sees 3; use a smaller"):
        choose_device("cuda", 4, THREE)


def test_a_lease_waits_for_enough_gpus_and_holds_none_meanwhile(tmp_path):
    got = []

    def take_two():
        with lease(THREE, 2, tmp_path) as gpus:
            got.extend(gpus)

    waiter = threading.Thread(target=take_two)
    with lease(THREE, 2, tmp_path) as first:
        waiter.start()
        waiter.join(0.5)
        assert not got
        # Another session may call the same GPUs by other names.
        with lease(name_gpus(["b", "c"], "1,2"), 1, tmp_path) as spare:
            assert [gpu.uuid for gpu in first + spare] == ["a", "b", "c"]
    waiter.join()
    assert len(got) == 2


def test_a_killed_session_gives_its_gpus_back(tmp_path):
    code = (
        "import sys, pathlib; from pytest_zero3.world.devices import *\n"
        "with lease([Gpu('0', 'a')], 1, pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with lease(THREE, 1, tmp_path) as gpus:
            assert gpus == [THREE[1]]
        holder.kill()
    with lease(THREE, 1, tmp_path) as gpus:
        assert gpus == [THREE[0]]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("started", "bad_fork", "count", "forks"),
    [
        (False, False, 2, True),
        (True, False, 2, False),
        (False, True, 2, False),
        (False, False, 0, False),
    ],
)
def test_hosts_fork_only_where_a_child_can_use_cuda(monkeypatch, started, bad_fork, count, forks):
    cuda = SimpleNamespace(is_initialized=lambda: started, _is_in_bad_fork=lambda: bad_fork)
    native = SimpleNamespace(_cuda_getDeviceCount=lambda: count)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, _C=native))
    assert (cuda_problem("cuda") is None) == forks
