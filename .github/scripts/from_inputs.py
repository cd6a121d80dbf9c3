"""Run ``zero3 matrix`` or ``zero3 bisect`` with a workflow's inputs, given as INPUT_* variables.

No shell ever reads them. Results go into the folder that is the second argument.
"""

import os
import shlex
import sys
from pathlib import Path

from pytest_zero3.cli import main

OPTIONS = {"matrix": ["against"], "bisect": ["good", "bad", "repo", "repeat"]}
OUTPUTS = {
    "matrix": {"json": "results.json", "markdown": "summary.md", "html": "grid.html"},
    "bisect": {"json": "result.json", "markdown": "summary.md", "log": "log.jsonl"},
}


def given(name: str) -> str:
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()


def words(name: str) -> list[str]:
    try:
        return shlex.split(given(name))
    except ValueError as error:
        print(f"zero3: the input {name}: {error}; quote it as in a shell", file=sys.stderr)
        sys.exit(2)


def arguments(command: str, folder: Path) -> list[str]:
    subject = given("package" if command == "bisect" else "file")
    if subject.startswith("-"):
        print(f"zero3: {subject!r} is an option; give a name or a path", file=sys.stderr)
        sys.exit(2)
    argv = [command, *filter(None, [subject])]
    argv += [f"--{name}={given(name)}" for name in OPTIONS[command] if given(name)]
    argv += [f"--{name}={word}" for name in ("stack", "with") for word in words(name)]
    argv += [f"--{name}={folder / file}" for name, file in OUTPUTS[command].items()]
    return [*argv, "--", *words("pytest-args")]


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    status = main(arguments(sys.argv[1], folder))
    summary = folder / "summary.md"
    if summary.exists() and (target := os.environ.get("GITHUB_STEP_SUMMARY")):
        with open(target, "ab") as file:
            file.write(summary.read_bytes())
    sys.exit(status)
