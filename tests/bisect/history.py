"""A git history of the package ``z3-lib``, made commit by commit."""

import os
import subprocess
from pathlib import Path

from tests.stacks import packages

#: A build backend inside the project, so that a commit builds with no download.
_BACKEND = """\
from pathlib import Path
from packages import make_wheel

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    source = Path("z3_lib/__init__.py").read_text()
    assert "unbuildable" not in source, "this commit does not build"
    return make_wheel(wheel_directory, "z3-lib", "0.0.dev0", source).name
"""
_PROJECTS = {
    "own": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["build"]\n',
    "setuptools": '[project]\nname = "z3-lib"\nversion = "5.0"\n'
    '[tool.setuptools]\npackages = ["z3_lib"]\n',
}


class History:
    def __init__(self, folder, backend="own", subdirectory=""):
        self.folder = folder
        self.project = folder / subdirectory
        self._day = 0
        (self.project / "z3_lib").mkdir(parents=True)
        (self.project / "pyproject.toml").write_text(_PROJECTS[backend])
        if backend == "own":
            (self.project / "build").mkdir()
            (self.project / "build" / "backend.py").write_text(_BACKEND)
            (self.project / "build" / "packages.py").write_text(Path(packages.__file__).read_text())
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *args):
        when = f"{1735732800 + self._day * 86400} +0000"
        environ = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
        for role in ("AUTHOR", "COMMITTER"):
            facts = {"NAME": "Ada", "EMAIL": "ada@example.invalid", "DATE": when}
            environ.update({f"GIT_{role}_{key}": value for key, value in facts.items()})
        return subprocess.check_output(
            ["git", *args], cwd=self.folder, env=environ, text=True
        ).strip()

    def commit(self, subject, source=None, tag=None):
        self._day += 1
        if source is not None:
            (self.project / "z3_lib" / "__init__.py").write_text(source + "\n")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject)
        if tag:
            self.git("tag", "-a", "-m", tag, tag)
        return self.git("rev-parse", "HEAD")

    def branch(self, name, start="HEAD"):
        self.git("checkout", "--quiet", "-B", name, start)

    def merge(self, branch, subject):
        self._day += 1
        self.git("checkout", "--quiet", "main")
        self.git("merge", "--quiet", "--no-ff", "-m", subject, branch)
        return self.git("rev-parse", "HEAD")


def snapshot(folder):
    """Every file and folder, those of git included."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
