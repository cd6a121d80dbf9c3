"""Run uv, and turn its failures into one line."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from pytest_zero3.compat import tomllib
from pytest_zero3.stacks.spec import BuildError, NetworkError

#: Old deepspeed does not build with the first. The others would aim uv at the wrong environment,
#: or change a resolution behind the back of the cache.
_DROPPED = (
    "DS_ACCELERATOR", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "UV_PYTHON", "UV_SYSTEM_PYTHON",
    "UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_EXCLUDE_NEWER", "UV_RESOLUTION",
    "UV_PRERELEASE", "UV_FORK_STRATEGY", "UV_EXCLUDE_NEWER_PACKAGE",
)  # fmt: skip
_OFFLINE = re.compile(
    r"Failed to fetch|error sending request|network was disabled|Network connectivity is disabled"
    r"|Could not resolve host|unable to access",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"\b(401 Unauthorized|403 Forbidden)")


def needs_password(answer: str) -> str:
    return (
        f"needs a password, or refuses the one given ({answer}); "
        "put the user and password in its URL or in ~/.netrc"
    )


def _variables() -> dict[str, str]:
    names = ("DEFAULT_INDEX", "INDEX_URL", "INDEX", "EXTRA_INDEX_URL", "FIND_LINKS")
    settings = {f"UV_{name}": os.environ.get(f"UV_{name}") for name in names}
    if not (settings["UV_DEFAULT_INDEX"] or settings["UV_INDEX_URL"]):
        settings["UV_DEFAULT_INDEX"] = os.environ.get("PIP_INDEX_URL")
    return {name: value for name, value in settings.items() if value}


def _own_settings() -> dict[str, Any]:
    """The user's and the system's ``uv.toml``, which apply to every run of uv."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    named = os.environ.get("UV_CONFIG_FILE")
    files = [Path(named)] if named else [Path("/etc/uv/uv.toml"), home / "uv" / "uv.toml"]
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, [] if os.environ.get("UV_NO_CONFIG") else files):
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise BuildError(f"{file}: {error}; correct it") from None
        settings |= table | table.get("pip", {})
    return settings


def index_settings() -> dict[str, str]:
    """The settings that say where packages come from, under the names of uv's variables.

    pip's index stands in for uv's. ``uv.toml`` holds the rest of that file, for cache keys.
    """
    own = _own_settings()
    listed = own.get("index", [])
    defaults = [each["url"] for each in listed if each.get("default")]
    extra = [each["url"] for each in listed if not (each.get("default") or each.get("explicit"))]
    settings = {"uv.toml": repr(own) if own else "", **(variables := _variables())}
    if not variables.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX_URL"}:
        settings["UV_DEFAULT_INDEX"] = next(iter(defaults), own.get("index-url", ""))
    extra = [variables.get("UV_INDEX", ""), *extra, *own.get("extra-index-url", [])]
    settings["UV_INDEX"] = " ".join(filter(None, extra))
    return {name: value for name, value in settings.items() if value}


def _executable() -> str:
    try:
        from uv import find_uv_bin

        return str(find_uv_bin())
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise BuildError("stacks are built with uv, which is not installed; run: pip install uv")


def run(*args: str | Path, cwd: Path) -> str:
    """Run uv and return its output, or raise `BuildError`. `cwd` must be a scratch folder."""
    environ = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    (cwd / "uv.toml").touch()  # uv looks no further up, where a project of the user's may be
    done = subprocess.run(
        [_executable(), "--color=never", "--no-progress", *map(str, args)],
        cwd=cwd,
        env={**environ, **_variables(), "UV_NO_WRAP": "1", "GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode == 0:
        return done.stdout
    if refusal := _REFUSED.search(done.stdout):
        raise NetworkError(f"the index {needs_password(refusal[0])}", done.stdout)
    # A package whose own build script cannot download is one that cannot be built here.
    if _OFFLINE.search(re.split("The build backend returned an error", done.stdout)[0]):
        raise NetworkError(
            f"a download failed; check the network and the index settings ({_gist(done.stdout)})",
            done.stdout,
        )
    raise BuildError(_gist(done.stdout), done.stdout)


def _gist(output: str) -> str:
    """Shorten uv's output to its chain of causes and the last line of any build backend."""
    start = re.search(r"^\s*(error:|\u00d7)", output, re.MULTILINE)
    text = re.split(r"\n\s*(?:hint|help):", output[start.end() if start else 0 :])[0]
    causes, *quoted = re.split(r"\[std(?:out|err)\]", text)
    # `uv pip` quotes the backend after its own error, and `uv build` lets it speak before.
    backend = (quoted[-1] if quoted else output[: start.start() if start else 0]).strip()
    if backend and "build backend" in causes:
        causes = causes.partition("The build backend")[0] + backend.splitlines()[-1].strip()
    causes = re.sub(r"\s*(Caused by:|cause:|[\u251c\u2570]\u2500\u25b6)", ":", causes)
    causes = re.sub(r" `[^`]*/source\b[^`]*`", "", causes)  # a scratch folder, gone by now
    gist = " ".join(causes.replace("\u2502", " ").split()).replace(":: ", ": ").replace(" :", ":")
    return gist if len(gist) <= 600 else f"{gist[:300]} ... {gist[-300:]}"
