"""Run the GPU tests and the stage-3 suite on this machine's GPUs, and write a report.

    python3 dev.py gpu [--here] [--report FILE] [--rehearse] [-- PYTEST_ARGS]

With two GPUs or more, worlds have a GPU for each of two ranks. With one, the suite runs on one
rank, and on two ranks that share the GPU over NCCL. ``--rehearse`` does the latter on the CPU.
"""

import argparse
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from pytest_zero3 import libraries  # noqa: E402
from pytest_zero3.world import devices  # noqa: E402

REPORT_VERSION = 1
#: Seconds after which the sessions are interrupted, so that the whole takes under 8 minutes.
LIMIT = 450
GPU_TESTS = ROOT / "tests" / "gpu"
#: Each session keeps about two cores busy.
CORES_PER_SESSION = 2


@dataclass
class Session:
    """One pytest controller. With ``shares``, a second process serves as its other node."""

    world: str
    files: list[Path]
    size: int
    shares: bool = False
    env: dict[str, str] = field(default_factory=dict)

    def start(self, folder, device, extra):
        self.folder = folder
        folder.mkdir()
        command = [sys.executable, "-m", "pytest", *self.files, "-q", "-p", "no:cacheprovider"]
        command += ["--zero-stage=3", f"--zero-world-size={self.size}", f"--zero-device={device}"]
        command += extra
        # A temporary folder of its own also gives it GPU leases of its own.
        env = os.environ | self.env | {"TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"}
        if not any(each.name == "zero3" for each in metadata.entry_points(group="pytest11")):
            env |= {"PYTHONPATH": str(ROOT), "PYTEST_PLUGINS": "pytest_zero3.plugin"}
        nodes = [([f"--zero-report={folder / 'report.json'}"], {})]
        if self.shares:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                command += [f"--zero-rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"]
            command += ["--zero-nnodes=2", f"--zero-shared-dir={folder}"]
            nodes.append((["--zero-node-rank=1"], {}))
            # NCCL refuses two ranks on one GPU only where it takes them to be on one host.
            for number, (_, own) in enumerate(nodes):
                own |= {"NCCL_HOSTID": f"zero3-node-{number}", "NCCL_IB_DISABLE": "1"}
                own |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        self.processes = []
        for number, (options, own) in enumerate(nodes):
            with open(folder / f"node{number}.log", "w") as log:
                self.processes.append(
                    subprocess.Popen(
                        [*map(str, command), *options],
                        cwd=ROOT,
                        env=env | own,
                        stdout=log,
                        stderr=log,
                        # A shell ignores SIGINT in what it runs in the background.
                        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                    )
                )

    def wait(self, deadline):
        """Returns whether it ended by itself."""
        try:
            for process in self.processes:
                process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return False
        return True

    def signal(self, number):
        for process in self.processes:
            process.send_signal(number)

    def result(self, is_complete):
        file = self.folder / "report.json"
        tests = json.loads(file.read_text())["tests"] if file.exists() else []
        status = self.processes[0].wait()
        fields = ("nodeid", "outcome", "failure")
        return {
            "world": self.world,
            "complete": is_complete,
            # Status 5 says that a share had no test left, as where its library is not installed.
            "passed": is_complete and status in (0, 5),
            "tests": [{name: test.get(name) for name in fields} for test in tests],
            "log": "" if status in (0, 5) else (self.folder / "node0.log").read_text()[-20_000:],
        }


def shares_of(files, count):
    """Deal the files out, the longest first, which are roughly the slowest."""
    ordered = sorted(files, key=lambda file: -file.stat().st_size)
    return [share for start in range(count) if (share := ordered[start::count])]


def plan(gpus, cores):
    """The sessions that run side by side, for the names of the usable GPUs."""
    files = [*(ROOT / "pytest_zero3" / "suite").glob("test_*.py"), *GPU_TESTS.glob("test_*.py")]
    count = max(1, cores // CORES_PER_SESSION // 2)
    if len(gpus) < 2:
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        alone = [
            Session("1 rank", share, 1, env=env) for share in shares_of(files, max(1, count // 2))
        ]
        return alone + [
            Session("2 ranks on one device", share, 2, True, env)
            for share in shares_of(files, count)
        ]
    pairs = [",".join(gpus[start : start + 2]) for start in range(0, len(gpus) - 1, 2)]
    return [
        Session("2 ranks", share, 2, env={"CUDA_VISIBLE_DEVICES": pairs[number % len(pairs)]})
        for number, share in enumerate(shares_of(files, count))
    ]


def hardware():
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    said = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout
    return {
        "gpus": (said or "").splitlines(),
        "nvcc": bool(shutil.which("nvcc")),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
    }


def run(sessions, device, extra):
    deadline = time.monotonic() + LIMIT
    with tempfile.TemporaryDirectory(prefix="zero3-gpu-") as scratch:
        for number, session in enumerate(sessions):
            session.start(Path(scratch, str(number)), device, extra)
        complete = [session.wait(deadline) for session in sessions]
        for number, patience in ((signal.SIGINT, 15), (signal.SIGKILL, 5)):
            for session in sessions:
                session.signal(number)
            deadline = time.monotonic() + patience
            for session in sessions:
                session.wait(deadline)
        return [session.result(done) for session, done in zip(sessions, complete, strict=True)]


def summarize(results):
    """The lines to print, and whether every kind of world ran whole and passed."""
    lines, passed = [], True
    for world in dict.fromkeys(each["world"] for each in results):
        own = [each for each in results if each["world"] == world]
        tests = [test for each in own for test in each["tests"]]
        counts = Counter(test["outcome"] for test in tests)
        passed &= bool(counts["passed"]) and all(each["passed"] for each in own)
        said = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()) if count)
        cut = "" if all(each["complete"] for each in own) else f"; cut short after {LIMIT} s"
        lines.append(f"{world}: {said or 'no test ran'}{cut}")
        lines += [f"  {test['nodeid']}" for test in tests if test["outcome"] in ("failed", "error")]
    return lines, passed


def main():
    parser = argparse.ArgumentParser("dev.py gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.json")
    parser.add_argument("--rehearse", action="store_true", help="run the one-GPU plan on the CPU")
    parser.add_argument("pytest_args", nargs="*")
    options = parser.parse_args()
    found = [] if options.rehearse else devices.find_gpus()
    gpus = [gpu.name for gpu in devices.candidates("cuda", found)]
    if not (gpus or options.rehearse):
        why = "; ".join(devices.passed_over("cuda", found)) or "torch sees no GPU"
        sys.exit(f"{why}; use a CUDA build of torch on a machine with one, or --rehearse")
    start, machine = time.monotonic(), hardware()
    device = "cpu" if options.rehearse else "cuda"
    print(f"Running on {', '.join(machine['gpus']) if gpus else 'the CPU'}, for up to 8 minutes.")
    results = run(plan(gpus, machine["cores"]), device, options.pytest_args)
    lines, passed = summarize(results)
    report = {
        "format": "pytest-zero3-gpu",
        "version": REPORT_VERSION,
        "passed": passed,
        "device": device,
        "seconds": round(time.monotonic() - start),
        "hardware": machine,
        "versions": {"python": platform.python_version(), **libraries.installed()},
        "summary": lines,
        "sessions": results,
    }
    options.report.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    print(*lines, f"{'passed' if passed else 'FAILED'}; see {options.report}", sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
