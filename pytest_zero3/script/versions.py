"""The versions in a text: pip's and conda's listings, the libraries' own reports, or prose."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_zero3.script import days

#: Found anywhere in a line. Any other package counts only on a line of a listing.
KNOWN = (
    *("deepspeed", "transformers", "accelerate", "peft", "trl", "datasets", "bitsandbytes"),
    *("pytorch-lightning", "lightning-fabric", "lightning", "tokenizers", "safetensors"),
    *("diffusers", "huggingface-hub", "torch", "llamafactory", "llmtuner", "ms-swift", "axolotl"),
)
_ALIASES = {"pytorch": "torch", "llama-factory": "llamafactory", "swift": "ms-swift"}
_VERSION = r"v?(\d+(?:\.\d+)+(?:\.?(?:a|b|rc|dev|post)\d*)*)(?:\+[\w.]+)?"
_NAMES = "|".join(name.replace("-", "[-_ ]") for name in (*KNOWN, *_ALIASES))
_IN_PROSE = re.compile(
    rf"(?<![\w/.-])({_NAMES})(?:\[[\w,-]+\])?(?:[\s`*'\"]|\.__version__){{0,9}}"
    rf"(?:version|info|is|was)?(?: \([^)]*\))?"
    rf"[\s`*'\":=@(|-]{{0,20}}{_VERSION}(?![\w]|\.\d)",
    re.IGNORECASE,
)
_LISTED = re.compile(
    rf"[-\s]*([A-Za-z][\w.-]*)(?:\[[\w,-]+\])?(?:\s*===?\s*|=|\s+){_VERSION}(?:[\s;=#].*)?"
)
_SHOWN = re.compile(rf"^\s*Name:\s*(\S+)\s+Version:\s*{_VERSION}", re.MULTILINE)
#: Lightning's issue form asks for the version, and names no package in the answer.
_ASKED = re.compile(rf"What version are you seeing the problem on\?\s+{_VERSION}")
#: The examples in an issue form, and what DeepSpeed's wheel was once built against.
_NOT_A_VERSION = re.compile(r"\(e\.g\.[^)]*\)|wheel compiled w\..*")
#: Chinese sets no space between a name, a few words such as "version is", and the number.
_UNSPACED = re.compile(r"[\u3000-\u9fff\uff00-\uffef]+")
_FEW_WORDS = 10
_LONGEST_LINE = 2000


@dataclass(frozen=True)
class Mention:
    name: str
    #: As typed, less any local part such as +cu121.
    version: Version
    line: int


@dataclass(frozen=True)
class Versions:
    #: Each package's first mention.
    first: dict[str, Mention]
    #: Later mentions of another version.
    conflicts: list[Mention]
    #: The day on which the report was posted, if the text says.
    posted: datetime.date | None = None


def read(text: str) -> Versions:
    first: dict[str, Mention] = {}
    conflicts: dict[tuple[str, Version], Mention] = {}
    for line, name, number in sorted(_mentions(text), key=lambda found: found[0]):
        try:
            version = Version(number)
        except InvalidVersion:
            continue
        name = canonicalize_name(name.replace(" ", "-"))
        mention = Mention(_ALIASES.get(name, name), version, line)
        if first.setdefault(mention.name, mention).version != version:
            conflicts.setdefault((mention.name, version), mention)
    return Versions(first, list(conflicts.values()), days.posted(text))


def _mentions(text: str) -> Iterator[tuple[int, str, str]]:
    text = _UNSPACED.sub(lambda words: " " if len(words[0]) <= _FEW_WORDS else " ; ", text)
    lines = [re.sub(r"(?:[ \t]|\.{3,})+", " ", line)[:_LONGEST_LINE] for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        line = _NOT_A_VERSION.sub("", line)
        if known := _IN_PROSE.findall(line):
            yield from ((number, name, version) for name, version in known)
        elif listed := _LISTED.fullmatch(line):
            yield number, listed[1], listed[2]
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    for (_, before), (number, line) in itertools.pairwise(filled):
        if shown := _SHOWN.match(f"{before} {line}") or _SHOWN.match(line):
            yield number, shown[1], shown[2]
        elif asked := _ASKED.search(f"{before} {line}"):
            yield number, "lightning", asked[1]
