#!/usr/bin/env python3
"""Set up .venv, then run one task in it. Further arguments go to pytest.

    python3 dev.py suite    the regression suite at stage 3
    python3 dev.py test     lint, types, the project's tests and the suite at stages 2 and 3
    python3 dev.py lint     lint and types alone
    python3 dev.py gpu      the GPU tests and the stage-3 suite on GPUs, with a report

With --here, nothing is set up and the running Python is used.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
#: The entries of the sweeps that run here. The nightly workflow runs them all.
SWEEP_SAMPLE = ("[qwen2_5_vl-zero3", "[pegasus-zero3", "[delora-zero3", "[ia3-zero3", "[orpo-zero3")
INPUTS = ("requirements-dev.txt", "constraints.txt", "pyproject.toml")


def run(*command: object) -> None:
    print("+", *command, flush=True)
    if status := subprocess.call([str(part) for part in command], cwd=ROOT):
        sys.exit(status)


def install_cpu_torch(pip: list[object]) -> bool:
    """Try pip's own index for torch without CUDA, and then PyTorch's. Says whether one had it."""
    (wanted,) = re.findall(r"^torch==\S+", (ROOT / INPUTS[0]).read_text(), re.MULTILINE)
    print(f"There is no GPU, so first comes the CPU build of {wanted}, about 0.2 GB.", flush=True)
    command = [*map(str, pip), "--no-deps", f"{wanted}+cpu"]
    sources = [], ["--index-url=https://download.pytorch.org/whl/cpu", "--retries=1"]
    return any(
        not subprocess.run(command + each, capture_output=True).returncode for each in sources
    )


def set_up() -> Path:
    python, stamp = VENV / "bin" / "python", VENV / "installed"
    content = b"".join((ROOT / name).read_bytes() for name in INPUTS)
    digest = hashlib.sha256(content + os.fsencode(ROOT)).hexdigest()
    if not (python.exists() and stamp.exists() and stamp.read_text() == digest):
        print(
            f"Installing requirements-dev.txt into {VENV}, which takes a few minutes.", flush=True
        )
        venv.create(VENV, with_pip=True, symlinks=True)
        install = "install", "--quiet", "--no-compile"
        if not shutil.which("nvidia-smi") and install_cpu_torch([python, "-m", "pip", *install]):
            print("Now come DeepSpeed and the other libraries, about 0.3 GB.", flush=True)
        else:
            print("Now come the libraries, with PyPI's torch: about 3 GB on Linux.", flush=True)
        run(python, "-m", "pip", *install, "-r", "requirements-dev.txt", "-e", ".")
        # pip would compile on one core. A few packages ship files for other Pythons, which fail.
        subprocess.call([python, "-m", "compileall", "-qq", "-j0", VENV / "lib"])
        stamp.write_text(digest)
    return python


def lint(python: Path) -> None:
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check")
    run(python, "-m", "mypy")
    run(python.with_name("lint-imports"))


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in ("suite", "test", "lint", "gpu"):
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("pytest-zero3 needs Python 3.10 or later; run dev.py with one")
    task, *rest = (argument for argument in arguments if argument != "--here")
    python = Path(sys.executable) if "--here" in arguments else set_up()
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    # Every world would compile this package, and rewrite pytest's plugins, all over again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if task == "suite":
        run(python, "-m", "pytest", "--zero-stage=3", *rest)
    elif task == "gpu":
        run(python, "tools/gpu.py", *rest)
    elif task == "lint":
        lint(python)
    elif rest:
        run(python, "-m", "pytest", *rest)
    else:
        lint(python)
        # Much of the time goes into one process's imports, so two workers suit even two cores.
        workers = "-n2", "--dist=loadfile"
        sample = " or ".join(["not sweeps", *SWEEP_SAMPLE])
        sweeps = "--zero-sweep", "-k", sample
        run(
            python,
            "-m",
            "pytest",
            "tests",
            "pytest_zero3/suite",
            *workers,
            *sweeps,
            "--durations=15",
        )


if __name__ == "__main__":
    main(sys.argv[1:])
