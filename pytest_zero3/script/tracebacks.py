"""The errors and the traceback in a report's text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

#: What torchrun, pdsh, Ray and a quoting reply put before each line.
_PREFIX = re.compile(r"^(?:\s*(?:>|\[(?:rank|default) ?\d+\]:?|\([^()]*pid=\d+[^()]*\)))+")
_FRAME = re.compile(r'File ["“]([^"”]+\.py)["”], line (\d+), in (<?\w+>?)(.*)')
#: As pytest, IPython and rich give them. What follows there need not be the line's source.
_SHORT_FRAME = re.compile(r"(?<!\S)(\S+\.py):(\d+)[:,]? in (?:[\w<>]+\.)*(<?\w+>?)()")
_ERROR = re.compile(r"(?<![\w(])([A-Z]\w*(?:Error|Exception))(?:: +(\S.*)|:?\s*$)")
#: A launcher raises these because a rank has failed.
_OF_LAUNCHERS = {"ChildFailedError", "CalledProcessError", "SignalException"}
#: The name of one of these alone does not tell which error is meant.
_COMMON = re.compile("(Assertion|Attribute|Index|Key|OS|Runtime|Type|Value)Error")
_CODE = re.compile(r"\b(except|raise|import|class)\s")
#: What a twin or another machine changes in a message.
_VARYING = re.compile(
    r"^'\w+' (object )?(?=has)|^'\w+' (?=object)|/[^\s'\":,)]+|0x[0-9a-f]+|\[.*|-?\d[\d.]*|[\W_]"
)
#: Python 3.11 has other words for a variable that was never set.
_REWORDED = re.compile(
    r"^(?:local|free) variable ('\w+') referenced.*|^cannot access \w+ variable ('\w+') where.*"
)
_TELLING_LETTERS, _COMPARED_LETTERS = 35, 70
_LONGEST_LINE = 2000


def _letters(message: str) -> str:
    """Releases reword the advice that follows a telling first sentence."""
    line = _REWORDED.sub(r"\1\2", message.strip().partition("\n")[0])
    first = _VARYING.sub("", line.partition(". ")[0])
    return (first if len(first) >= _TELLING_LETTERS else _VARYING.sub("", line))[:_COMPARED_LETTERS]


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    #: The line's text, or nothing where the report does not show it.
    source: str = ""


class PostedError(NamedTuple):
    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message[:150]}".rstrip(": ")

    def is_like(self, kind: str, message: str) -> bool:
        """Whether an exception is this one, but for its sizes, paths and the model's class."""
        ours, theirs = map(_letters, (message, self.message))
        # A paste may be cut short, or go on with another rank's output.
        is_start = ours and theirs and (ours.startswith(theirs) or theirs.startswith(ours))
        is_told = not theirs and not _COMMON.fullmatch(self.type)
        return kind.rpartition(".")[2] == self.type and bool(is_start or is_told or ours == theirs)


def _lines(text: str) -> list[str]:
    lines = (_PREFIX.sub("", line[:_LONGEST_LINE]).strip() for line in text.split("\n"))
    return list(filter(None, lines))


def _error_in(line: str) -> PostedError | None:
    found = _ERROR.search(line)
    if not found or found[1] in _OF_LAUNCHERS or _CODE.search(line[: found.start()]):
        return None
    return PostedError(found[1], (found[2] or "").strip("`* "))


def errors(text: str) -> list[PostedError]:
    return list(dict.fromkeys(filter(None, map(_error_in, _lines(text)))))


def first_traceback(text: str) -> list[Frame]:
    """Later ones in a thread may be other people's, on other versions."""
    return list(dict.fromkeys(_frames(_lines(text))))


def _frames(lines: Sequence[str]) -> Iterator[Frame]:
    has_begun = False
    for line, following in itertools.pairwise([*lines, ""]):
        if found := _FRAME.search(line) or _SHORT_FRAME.search(line):
            has_begun = True
            is_source = found.re is _FRAME and not (
                _FRAME.search(following) or _error_in(following)
            )
            source = found[4].strip() or (following if is_source else "")
            yield Frame(found[1].replace("\\", "/"), int(found[2]), found[3], source)
        elif has_begun and _error_in(line):
            return
