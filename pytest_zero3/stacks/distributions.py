"""What is installed in an environment, read from its metadata without importing anything."""

from __future__ import annotations

import csv
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

PLUGIN = "pytest-zero3"
_NOT_LIBRARIES = {"tests", "test", "docs", "examples", "benchmarks", "scripts", "__pycache__"}


class Distribution:
    """One ``.dist-info`` folder. Links are followed, so `site` is where the files really are."""

    def __init__(self, info: Path) -> None:
        self.info = info.resolve()
        self.site = self.info.parent
        self._metadata = PathDistribution(self.info)
        name, _, rest = info.stem.partition("-")
        self.name: str = canonicalize_name(name)
        self.version = rest.partition("-")[0] or self._metadata.version

    @property
    def from_index(self) -> bool:
        """Whether ``name==version`` would give this same code."""
        return "+" not in self.version and not (self.info / "direct_url.json").exists()

    def requirements(self, extra: str = "", **markers: str) -> list[Requirement]:
        return applicable(self._metadata.requires or (), extra, **markers)

    @cached_property
    def files(self) -> dict[str, str]:
        """The hash of each file, by its path below `site`. importlib's own list is too slow."""
        if record := self._metadata.read_text("RECORD"):
            return {row[0]: row[1] for row in csv.reader(record.splitlines()) if len(row) > 1}
        names = (self._metadata.read_text("top_level.txt") or self.name.replace("-", "_")).split()
        return {f"{name}{suffix}": "" for name in names for suffix in ("", ".py")}

    def top_level(self) -> set[str]:
        """The names of the files and folders that it installs directly in `site`."""
        names = {path.partition("/")[0] for path in self.files} - {"..", "", "__pycache__"}
        return {name for name in names if (self.site / name).exists()} | {self.info.name}

    def scripts(self) -> list[Path]:
        paths = [(self.site / path).resolve() for path in self.files if path.startswith("../")]
        return [path for path in paths if path.parent.name == "bin" and path.is_file()]

    def modules(self) -> list[str]:
        """The top-level names that people import it by."""
        names = {
            path.partition("/")[0].partition(".")[0]
            for path in self.files
            if path.endswith((".py", ".so"))
        }
        own = self.name.replace("-", "_")
        if own in names:
            return [own]
        return sorted(n for n in names - _NOT_LIBRARIES if n.isidentifier() and n[:2] != "__")


def applicable(lines: Iterable[str], extra: str = "", **markers: str) -> list[Requirement]:
    """The requirements that apply on this machine, but for ``markers``, without their own."""
    found = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate({"extra": extra, **markers}):
            requirement.marker = None
            requirement.name = canonicalize_name(requirement.name)
            found.append(requirement)
    return found


def scan(folders: Iterable[Path]) -> dict[str, Distribution]:
    """Find the distributions in these folders, by name. As in an import, the first folder wins."""
    found: dict[str, Distribution] = {}
    for folder in folders:
        for info in sorted([*folder.glob("*.dist-info"), *folder.glob("*.egg-info")]):
            if info.is_dir():
                distribution = Distribution(info)
                found.setdefault(distribution.name, distribution)
    return found


def installed_here() -> dict[str, Distribution]:
    """What the running interpreter has, also through folders that ``.pth`` files add."""
    sites = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")}
    return scan(
        Path(folder)
        for folder in sys.path
        if folder in sites or (folder and any(Path(folder).glob("*.dist-info")))
    )


def closure(name: str, installed: Mapping[str, Distribution]) -> dict[str, Distribution]:
    """The distribution `name` and all that it requires, as far as they are installed."""
    found: dict[str, Distribution] = {}
    seen = set()
    pending = [(name, "")]
    while pending:
        item = name, extra = pending.pop()
        if item not in seen and name in installed:
            seen.add(item)
            found[name] = installed[name]
            for requirement in installed[name].requirements(extra):
                pending += [(requirement.name, wanted) for wanted in ("", *requirement.extras)]
    return found


def unmet(
    installed: Mapping[str, Distribution], versions: Mapping[str, str]
) -> list[tuple[Distribution, Requirement]]:
    """The requirements of `installed` that `versions` (by package name) break."""
    return [
        (distribution, requirement)
        for distribution in installed.values()
        for requirement in distribution.requirements()
        if requirement.name in versions
        and not requirement.specifier.contains(versions[requirement.name], prereleases=True)
    ]
