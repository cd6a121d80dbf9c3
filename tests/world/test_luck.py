"""In real worlds, a verdict does not depend on timing, on hash seeds or on which rank saves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nightly import nightly
from tests.sessions import Session, eventually

HIDING = """
import time, pytest
from hypothesis import assume, given, settings, strategies as st
from pytest_zero3 import KnownBug

BUG = KnownBug(id="b", title="t", advice="a", affected=["torch"], failure="^KeyError")

def rank_0_fails_late(world):
    time.sleep(3.5)
    assert False, "the real failure"

def test_skip(zero_world):
    if zero_world.rank:
        pytest.skip("rank 0 checks")
    rank_0_fails_late(zero_world)

@pytest.mark.parametrize("how", [
    pytest.param("xfail", marks=pytest.mark.xfail(raises=KeyError)),
    pytest.param("known", marks=pytest.mark.zero_known_bug(BUG)),
])
def test_expected(zero_world, how):
    if zero_world.rank:
        raise KeyError
    rank_0_fails_late(zero_world)

@settings(max_examples=1)
@given(st.none())
def test_assume(zero_world, nothing):
    assume(zero_world.rank == 0)
    time.sleep(0.5)
    assert False, "the real failure"

def test_like_an_echo(zero_world):
    if zero_world.rank:
        pytest.skip("rank 0 checks")
    raise RuntimeError("the real failure: Connection reset by peer")

@pytest.mark.xfail(strict=True, raises=KeyError)
def test_late_xfail(zero_world):
    if zero_world.rank:
        time.sleep(3.5)
        raise KeyError

def test_skip_before_a_new_group(zero_world):
    import torch
    if zero_world.rank:
        pytest.skip("rank 0 waits in the store")
    torch.distributed.new_group()
"""

WAITING = """
import datetime, importlib, os, subprocess, threading, time, concurrent.futures, pytest, torch, tqdm
import torch.distributed as dist

def for_a_program():
    subprocess.Popen(["sleep", "3"])
    os.wait()

def for_a_future():
    done = torch.futures.Future()
    threading.Timer(3, done.set_result, [1]).start()
    done.wait()

@pytest.mark.parametrize("wait", [for_a_program, for_a_future])
def test_waits(zero_world, wait):
    if zero_world.rank == 0:
        wait()
    zero_world.barrier()

@pytest.mark.parametrize("then", ["barrier", "return"])
def test_thread(zero_world, then):
    group = dist.new_group(backend="gloo")
    if zero_world.rank == 0:
        threading.Timer(3, dist.barrier, [group]).start()
    else:
        dist.barrier(group)
    if then == "barrier":
        zero_world.barrier()

def test_expects_a_timeout(zero_world):
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=4))
    if zero_world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier(group)

def test_deadlock_among_idle_threads(zero_world):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(int).result()
    importlib.import_module("fsspec.asyn").get_loop()
    with tqdm.tqdm(total=1):
        if zero_world.rank == 0:
            dist.barrier(async_op=True).wait()
"""

PARAMETERS = """
import os, random, numpy, pytest, torch

DRAWN = [random.random(), numpy.random.rand(), torch.rand(1).item()]
NAMES = {"q", "k", "v", "o", "up", "down"}

@pytest.mark.parametrize("option", [{"name": name, "drawn": DRAWN} for name in NAMES])
def test_same(zero_world, option):
    seen = [None] * zero_world.size
    torch.distributed.all_gather_object(seen, option)
    assert seen[0] == seen[1]

@pytest.mark.parametrize("option", [[1], [2]][:: -1 if os.environ.get("RANK") == "1" else 1])
def test_reordered(zero_world, option):
    pass
"""

WEIGHTS = """
import pickle, pytest, torch
from pytest_zero3 import *

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(7, 9), torch.nn.BatchNorm1d(9)
        self.register_buffer("seen", torch.zeros(7))
        self.register_buffer("constant", torch.arange(3.0))

    def forward(self, batch):
        self.seen += batch.sum(0)
        return self.norm(self.linear(batch))

@pytest.mark.zero(stage=[2, 3])
@pytest.mark.parametrize("truth", ["full_state_dict", "engine"])
def test_buffers(zero_world, truth):
    engine = zero_world.initialize(Net())
    zero_world.train(engine, loss=lambda engine: engine(torch.randn(4, 7)).pow(3).mean())
    reference = engine if truth == "engine" else zero_world.full_state_dict(engine)
    engine.save_16bit_model(str(zero_world.tmp_path / "export"))
    engine.save_checkpoint(str(zero_world.tmp_path / "raw"))
    zero_world.barrier()
    for folder in ("export", "raw"):
        assert_same_weights(zero_world.tmp_path / folder, reference)
    saved = dict(read_weights(zero_world.tmp_path / "export"))
    left_to_rank_0 = truth == "engine" and zero_world.stage == 2 and zero_world.rank
    for name in ["constant"] if left_to_rank_0 else ["constant", "seen", "norm.running_mean"]:
        with pytest.raises(WeightsError, match=name):
            assert_same_weights(saved | {name: saved[name] + 1}, reference)

def test_a_wrong_buffer_on_one_rank_is_still_seen(zero_world):
    plain = snapshot(model := Net())
    engine = zero_world.initialize(model)
    model.constant += zero_world.rank
    findings = check_weights(snapshot(engine), plain)
    assert [each.keys for each in findings] == [("constant",)] * zero_world.rank

def test_saves_like_a_state_dict(zero_world, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 5))
    model[1].weight = model[0].weight
    state = zero_world.full_state_dict(zero_world.initialize(model))
    torch.save(state, tmp_path / "a.bin")
    torch.save({"model": read_weights(tmp_path / "a.bin")}, tmp_path / "b.bin")
    a, b = (torch.load(tmp_path / name, weights_only=True) for name in ("a.bin", "b.bin"))
    assert a["0.weight"].data_ptr() == a["1.weight"].data_ptr()
    for loaded in (a, b["model"]):
        assert_same_weights(loaded, state)
    assert isinstance(pickle.loads(pickle.dumps(state)), Snapshot)

@pytest.mark.parametrize("call", [
    lambda model: assert_full_shapes(model.state_dict()),
    lambda model: check_weights({"weight": torch.ones(6, 6)}, model.state_dict()),
    snapshot,
], ids=["saved", "reference", "snapshot"])
def test_dtensors(zero_world, call):
    from torch.distributed.fsdp import fully_shard
    with pytest.raises(Zero3Error, match="DTensor"):
        call(fully_shard(torch.nn.Linear(6, 6)))

def test_dtensors_on_disk(zero_world, tmp_path):
    from torch.distributed.fsdp import fully_shard
    torch.save(fully_shard(torch.nn.Linear(6, 6)).state_dict(), tmp_path / "model.bin")
    with pytest.raises(Zero3Error, match="DTensor"):
        assert_full_shapes(tmp_path / "model.bin")

@pytest.mark.parametrize("scheme", ["pipeline", "expert", "tensor"])
def test_model_parallelism(zero_world, tiny_model, scheme):
    import deepspeed
    linear = torch.nn.Linear(4, 4)
    if scheme == "pipeline":
        model = deepspeed.pipe.PipelineModule([linear, torch.nn.Linear(4, 4)], num_stages=2)
    elif scheme == "expert":
        model = deepspeed.moe.layer.MoE(4, linear, num_experts=2, ep_size=2)
    else:
        model = deepspeed.module_inject.layers.LinearLayer(linear, torch.distributed.group.WORLD)
    with pytest.raises(Zero3Error, match=f"{scheme} parallelism"):
        snapshot(model)

def test_two_inputs(zero_world):
    class Pair(torch.nn.Linear):
        def forward(self, left, right):
            return super().forward(left + right)
    with pytest.raises(Zero3Error, match="loss="):
        zero_world.train(zero_world.initialize(Pair(7, 5)))
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    files = {
        "test_hiding.py": HIDING,
        "test_waiting.py": WAITING,
        "test_parameters.py": PARAMETERS,
        "test_weights.py": WEIGHTS,
    }
    for name in files:
        files[name] += "\npytestmark = pytest.mark.zero(stage=3)"
    # As in a cluster's job, whose own torchrun settings must not reach ours.
    env = {"PYTHONHASHSEED": "random", "PET_RDZV_BACKEND": "nonesuch"}
    folder = tmp_path_factory.mktemp("luck")
    return Session(folder, "--zero-device=cpu", files=files, env=env).wait()


def outcomes(session, prefix):
    found = [test for test in session.report["tests"] if test["scenario"].startswith(prefix)]
    return [test["outcome"] for test in found]


@pytest.mark.parametrize(
    "name", ["skip", "expected[xfail]", "expected[known]", "assume", "like_an_echo"]
)
def test_what_one_rank_expects_hides_no_failure_of_another(session, name):
    assert session[f"test_{name}"]["outcome"] == "failed"
    assert "the real failure" in session[f"test_{name}"]["failure"]["message"]


def test_a_rank_that_passes_early_does_not_break_a_strict_xfail(session):
    assert session["test_late_xfail"]["outcome"] == "xfailed"


def test_a_rank_that_waits_for_a_skipped_one_is_no_deadlock(session):
    assert session["test_skip_before_a_new_group"]["outcome"] == "skipped"


@pytest.mark.parametrize(
    ("prefix", "count"),
    [
        ("test_waits", 2),
        ("test_thread", 2),
        ("test_expects_a_timeout", 1),
        ("test_same", 6),
        ("test_buffers", 4),
        ("test_a_wrong_buffer", 1),
        ("test_saves_like", 1),
        ("test_dtensors", 4),
        ("test_model_parallelism", 3),
        ("test_two_inputs", 1),
    ],
)
def test_passes(session, prefix, count):
    assert outcomes(session, prefix) == ["passed"] * count


def test_idle_threads_hide_no_deadlock(session):
    text = session.failure("test_deadlock_among_idle_threads")
    assert text.startswith("deadlock: rank 0 entered")
    assert "waiting in an asynchronous collective" in text


def test_parameters_in_another_order_are_refused(session):
    assert "other parameters than rank 0" in session.failure("test_reordered[option0]")


POOL = """
from concurrent.futures import ThreadPoolExecutor
POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()
"""
OPENMP = """
import torch
torch.set_num_threads(2)
def work():
    return (torch.randn(600, 600) @ torch.randn(600, 600)).exp().sum()
work()
"""
USES_POOL = "def test_pool(zero_world): assert POOL.submit(abs, -1).result() == 1"


@nightly
def test_only_the_modules_that_start_threads_run_cold(tmp_path):
    files = {
        "test_a.py": "import os\ndef test_warm(zero_world): assert os.getpgrp() != os.getsid(0)",
        "test_b.py": POOL + USES_POOL,
        "test_c.py": OPENMP + "def test_openmp(zero_world): assert work()",
    }
    arguments = ["test_a.py", "test_b.py::test_pool", "test_c.py", "--zero-world-size=1"]
    session = Session(tmp_path, "--zero-stage=3", "--zero-timeout=20", *arguments, files=files)
    assert list(session.wait().outcomes().values()) == ["passed"] * 3
    assert session.report["launch"] == ["cold", "warm"]
    assert "launched cold, as importing test_b.py started the thread ThreadPool" in session.output
    assert "launched cold, as importing test_c.py started native threads" in session.output


@nightly
def test_a_conftest_that_starts_threads_makes_every_test_cold(tmp_path):
    files = {"conftest.py": POOL, "test_a.py": f"from conftest import POOL\n{USES_POOL}"}
    arguments = ["--zero-stage=3", "--zero-timeout=20", "--zero-world-size=1"]
    session = Session(tmp_path, *arguments, files=files).wait()
    assert session.outcomes() == {"test_pool": "passed"}
    assert "launched cold, as a conftest.py or a plugin started the thread" in session.output


LOADERS = """
import os, pathlib, pytest, torch
from multiprocessing import shared_memory

KEPT = []

@pytest.mark.parametrize(("context", "strategy", "ending"), [
    ("fork", "file_descriptor", "passes"),
    ("fork", "file_system", "crashes"),
    ("spawn", "file_descriptor", "passes"),
])
def test_loader(zero_world, context, strategy, ending):
    torch.multiprocessing.set_sharing_strategy(strategy)
    before = set(os.listdir("/dev/shm"))
    loader = torch.utils.data.DataLoader(
        torch.ones(8, 3), num_workers=1, persistent_workers=True, multiprocessing_context=context
    )
    KEPT.extend([loader, list(loader), shared_memory.SharedMemory(create=True, size=8)])
    with open("made", "a") as file:
        print(*set(os.listdir("/dev/shm")) - before, file=file)
    if ending == "crashes":
        os._exit(1)
"""


@nightly
@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
def test_loader_workers_leave_nothing(tmp_path, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    arguments = ["--zero-stage=3", "--zero-world-size=1"]
    env = {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    session = Session(tmp_path, *arguments, files={"test_a.py": LOADERS}, env=env).wait()
    assert list(session.outcomes().values()) == ["passed", "failed", "passed"]
    made = set((tmp_path / "made").read_text().split())
    assert {name[:3] for name in made} >= {"sem", "psm", "tor"}
    eventually(lambda: not session.processes(), 20)
    assert not made & set(os.listdir("/dev/shm"))
    assert not list(temporary.iterdir())


FULL_DISK = """
import contextlib, os, tempfile

def test_deadlock(zero_world):
    if zero_world.rank == 0:
        with contextlib.suppress(OSError), open(f"{tempfile.gettempdir()}/big", "wb", 0) as file:
            while True:
                file.write(bytes(4096))
        zero_world.barrier()
"""


@nightly
def test_a_deadlock_is_named_while_the_temporary_folder_is_full(tmp_path):
    (tmp_path / "small").mkdir()
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none small && exec "$@"', ""]
    if sys.platform != "linux" or subprocess.call([*mount, "true"], cwd=tmp_path):
        pytest.skip("needs user namespaces, to mount a small file system")
    arguments = ["--zero-stage=3", "--zero-timeout=30", "--capture=sys"]
    files, env = {"test_a.py": FULL_DISK}, {"TMPDIR": str(tmp_path / "small")}
    session = Session(tmp_path, *arguments, files=files, env=env, prefix=mount).wait()
    assert session.failure("test_deadlock").startswith("deadlock: rank 0 entered")


WARNINGS = """
import warnings, pytest_zero3, torch

def test_saves(zero_world):
    engine = zero_world.initialize(torch.nn.Linear(7, 5))
    pytest_zero3.assert_full_shapes(zero_world.full_state_dict(engine))
    assert "installed" in pytest_zero3.__file__

def test_warns(zero_world):
    warnings.warn("fatal")
"""


@nightly
def test_warnings_as_errors_from_an_installed_wheel(tmp_path):
    # pytest rewrites, and so warns about, only the packages that a distribution lists as files.
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    target, root = tmp_path / "installed", Path(__file__).parents[2]
    subprocess.run([*install, f"--python={sys.executable}", f"--target={target}", root], check=True)
    files = {"test_a.py": WARNINGS, "pytest.ini": "[pytest]\nfilterwarnings = error"}
    arguments = ["test_a.py", "--zero-stage=3", "-W", "error"]
    session = Session(tmp_path, *arguments, files=files, env={"PYTHONPATH": str(target)}).wait()
    assert session.outcomes() == {"test_saves": "passed", "test_warns": "failed"}
    assert session["test_warns"]["failure"]["type"] == "UserWarning"
    assert session.status == 1
    assert "is deprecated" in session.output.partition("warnings summary")[2]
