"""The CUDA path's logic, without a GPU: described devices, scripted events and stand-in modules."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_zero3 import Zero3Error, libraries
from pytest_zero3.known_bugs import Where
from pytest_zero3.patching import shims
from pytest_zero3.settings import Settings
from pytest_zero3.suite import bugs, invariants
from pytest_zero3.suite.recipes import Plain
from pytest_zero3.suite.scenario import Case, Scenario
from pytest_zero3.world import devices, launcher
from tests.nightly import nightly
from tests.world.simulation import DEADLINE, Script, Step, run

ROOT = Path(__file__).parents[2]


def described(*capabilities, memory="", **listing):
    cards = [[f"u{number}", each] for number, each in enumerate(capabilities)]
    usual = {"architectures": ["sm_75", "sm_90a", "compute_120"], "is_rocm": False, "has_p2p": True}
    return devices.describe_gpus({"cards": cards, **usual, **listing}, memory, None)


def test_busy_and_old_gpus_are_passed_over_with_the_reason():
    gpus = described(90, 61, 86, memory="GPU-u0, 70000, 81000\nGPU-u1, 0, 8000\nGPU-u2, 900, 24000")
    assert [gpu.name for gpu in devices.candidates("auto", gpus)] == ["2"]
    assert [gpu.name for gpu in devices.candidates("cuda", gpus)] == ["2", "0"]
    assert [devices.choose_device(asked, 2, gpus) for asked in ("auto", "cuda")] == ["cpu", "cuda"]
    assert devices.passed_over("auto", gpus) == [
        "GPU 0 has over half its memory in use; --zero-device=cuda takes it",
        "GPU 1 is too old for this build of torch",
    ]
    with pytest.raises(Zero3Error, match=r"sees 2 \(GPU 1 is too old"):
        devices.choose_device("cuda", 3, gpus)


def test_rocm_is_used_on_request_and_not_passed_over_in_silence():
    gpus = described(94, architectures=["gfx942"], is_rocm=True)
    assert [devices.choose_device(asked, 1, gpus) for asked in ("auto", "cuda")] == ["cpu", "cuda"]
    assert "AMD" in devices.passed_over("auto", gpus)[0]


def test_a_lease_that_waits_says_so_once_and_needs_no_user_name(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_QUIET_WAIT", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("getpass.getuser", lambda: {}["no name for this uid"])
    first, said = devices.lease(described(90), 1), []
    first.__enter__()

    def say(text):
        said.append(text)
        first.__exit__(None, None, None)

    with devices.lease(described(90), 1, say=say):
        assert said == ["waiting for 1 GPU, which another of your sessions holds"]


@pytest.mark.parametrize("has_p2p", [True, False])
def test_tests_on_a_gpu_get_no_tf32_and_what_accelerate_demands(monkeypatch, tmp_path, has_p2p):
    monkeypatch.setattr(devices, "find_gpus", lambda: described(89, 89, has_p2p=has_p2p))
    monkeypatch.setattr(launcher, "Torchrun", lambda size, setup, env, *_: env)
    worlds = launcher.Launcher(Settings(), lambda: tmp_path)
    env = worlds._start(worlds._setup("entry", 2, {"args": []}), 2)
    assert env["NVIDIA_TF32_OVERRIDE"] == env["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "0"
    assert ("NCCL_P2P_DISABLE" in env) == ("NCCL_IB_DISABLE" in env) == (not has_p2p)
    assert "NVIDIA_TF32_OVERRIDE" not in worlds._start(worlds._setup("entry", 2, None), 2)


GATHER, BARRIER = Step("collective", 0, (0, 1, 1)), Step("collective", 0, (0, 1))


@pytest.mark.parametrize("others", [(BARRIER,), ()], ids=["barrier", "finished"])
def test_on_nccl_a_one_sided_collective_is_named_before_the_deadline(request, others):
    outcome = run(request.node, [Script((GATHER, *others)), Script(others)], "cuda")
    assert (outcome.verdict, outcome.text.split()[0]) == ("failed", "deadlock:")
    assert outcome.seconds < DEADLINE / 10


def test_on_nccl_waiting_for_a_slow_rank_is_no_deadlock(request):
    scripts = [Script((GATHER, BARRIER)), Script((Step("work", 60), GATHER, BARRIER))]
    assert run(request.node, scripts, "cuda").verdict == "passed"


def test_on_nccl_the_ranks_that_a_skip_leaves_waiting_tear_down(request):
    scripts = [Script(ending="skip"), Script((BARRIER,))]
    assert run(request.node, scripts, "cuda").verdict == "skipped"
    scripts[1] = Script((BARRIER,), teardown_fails=True)
    assert run(request.node, scripts, "cuda").verdict == "failed"


def output_of(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_abort_signal_aborts_the_groups_and_raises_an_echo():
    code = """
import os, sys, time, types
c10d = types.SimpleNamespace(_abort_process_group=lambda: print("aborted"))
sys.modules["torch.distributed"] = types.SimpleNamespace(distributed_c10d=c10d)
from pytest_zero3.world.worker import aborting, facts
aborter = aborting.Aborter()
aborter.poll()
try:
    os.kill(os.getpid(), aborting.SIGNAL)
    time.sleep(60)
except RuntimeError as error:
    print(facts.describe_error(error)["echo"])
aborter.poll()
"""
    assert output_of(code) == ["True", "aborted"]


def test_a_host_leaves_modules_that_start_cuda_to_its_children(tmp_path):
    probe = (
        "import torch\ntry:\n    torch.cuda.get_device_capability()\nexcept Exception:\n    pass\n"
    )
    modules = {"gpu_ops": probe, "uses_gpu_ops": "import gpu_ops", "harmless": ""}
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    code = """
import sys, torch
from pytest_zero3.world.worker.preload import preload
sys.path.append(sys.argv[1])
names = ["uses_gpu_ops", "harmless", "gpu_ops"]
real = torch.cuda._lazy_init
preload(names, keep_cuda_off=True)
print(*(name for name in names if name in sys.modules), torch.cuda._lazy_init is real)
"""
    assert output_of(code, tmp_path) == ["harmless", "True"]


def test_a_probe_for_nvcc_fails_quietly_and_other_errors_do_not():
    def builder(error):
        def probe():
            raise error

        return SimpleNamespace(is_compatible=probe)

    missing = type("MissingCUDAException", (Exception,), {})
    ops = SimpleNamespace(ALL_OPS={"a": builder(missing()), "b": builder(KeyError())})
    shims._probe_without_nvcc(ops, [])
    assert ops.ALL_OPS["a"].is_compatible() is False
    with pytest.raises(KeyError):
        ops.ALL_OPS["b"].is_compatible()


def devices_of(model):
    return {each.device.type for each in [*model.parameters(), *model.buffers()]}


def test_references_are_built_on_the_worlds_device():
    """The meta device stands for a GPU."""
    import torch

    world = SimpleNamespace(device=torch.device("meta"))
    case = Case(Scenario("", Plain(), id), world, None)
    assert devices_of(case.model()) == devices_of(Plain("lit", lazy=True).twin(case)) == {"meta"}
    assert devices_of(case.load(lambda: torch.nn.BatchNorm1d(2, device="cpu"))) == {"meta"}
    assert devices_of(invariants._back_on_device(case, torch.nn.BatchNorm1d(2))) == {"meta"}


def test_buffers_follow_the_parameters_that_zero_init_has_placed(monkeypatch):
    import torch

    from pytest_zero3.suite.modules import Mixed

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k | {"device": "meta"}))
    assert devices_of(Mixed()) == {"meta"}


def test_a_hang_that_nccl_leaves_undefined_is_strict_on_a_cpu_alone(monkeypatch):
    monkeypatch.setattr(libraries, "satisfied", lambda _: True)
    known = bugs.of_test("test_adapter_save[prompt_tuning]")
    known = [bug for bug in known if bug.id == "prompt-tuning-save-hangs"]
    for device, is_strict in (("cpu", True), ("cuda", False)):
        (bug,) = [each for each in known if each.applies(Where("", 3, 2, device))]
        assert bug.strict == is_strict
        assert bug.explains("Crash", "was killed by SIGABRT") != is_strict


@pytest.mark.zero(stage=3, world_size=2)
def test_deepspeeds_own_groups_outlast_a_debugging_session(zero_world):
    import torch

    group = torch.distributed.new_group([0, 1])
    assert group._get_backend(zero_world.device).options._timeout.total_seconds() > 3600


@pytest.mark.parametrize("gpus", [1, 2, 8])
@pytest.mark.parametrize("cores", [2, 16, 200])
def test_every_file_runs_once_in_each_kind_of_world(gpus, cores):
    sessions = runpy.run_path(str(ROOT / "tools" / "gpu.py"))["plan"]([*"01234567"[:gpus]], cores)
    kinds = {(each.size, each.shares) for each in sessions}
    assert kinds == ({(1, False), (2, True)} if gpus == 1 else {(2, False)})
    for size, _ in kinds:
        names = [file.name for each in sessions if each.size == size for file in each.files]
        assert len(names) == len(set(names))
        assert {"test_cuda.py", "test_peft.py", "test_parity.py"} < set(names)
    assert {len(each.env["CUDA_VISIBLE_DEVICES"].split(",")) for each in sessions} == {min(gpus, 2)}


@nightly
def test_the_gpu_command_rehearses_both_worlds_and_reports_them(tmp_path):
    command = [sys.executable, ROOT / "dev.py", "gpu", "--here", "--report", tmp_path / "r.json"]
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    env["CUDA_VISIBLE_DEVICES"] = ""
    refused = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (refused.returncode, "torch sees no GPU" in refused.stderr) == (1, True)
    subprocess.run([*command, "--rehearse", "--", "-k", "sees_true_weights"], env=env, check=True)
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["summary"] == ["1 rank: 2 passed", "2 ranks on one device: 2 passed"]
    assert (report["version"], report["device"], report["passed"]) == (1, "cpu", True)
    assert report["versions"]["deepspeed"] == libraries.version("deepspeed")
