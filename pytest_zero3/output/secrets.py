"""Takes secrets and home folders out of text that is meant to be pasted in public.

A secret is known by its name, as in ``--wandb_key X``, or by its form. Once it has been seen under
a name anywhere, it is also taken out where it stands alone, as in an exception's message.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from pytest_zero3.output.text import without_control_codes

MASK = "***"
_SOURCE_LIMIT = 1_000_000
#: A shorter value is taken out only beside its name. Elsewhere it is more likely a plain word.
_SHORTEST = 6

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook|connection_?string"
    r"|(api|access|private|license|account|auth)(key|token)"
    r"|(^|_)(token|key|pass|pwd?|pat|auth|login|creds|sig|signature|sas|dsn|cookie)(_|$)"
)
#: In machine learning, most tokens and keys are no secrets.
_HARMLESS_NAME = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|image|video|audio|start|end|stop|special|per|next|new)_token"
    r"|token_(ids?|types?|accuracy|indices|adapter|count|classification|embed\w*)$|key_value"
    r"|(^|_)(text|label|prompt|input|output|target|column|sort|metric|data|missing|unexpected)_key$"
    r"|(^|_)key_(prefix|layer|states|proj)|_(file|path|dir|sock|error)$|^(old)?pwd$"
    r"|(for|back)ward_pass"
)
_HARMLESS_VALUE = re.compile(r"(?i)true|false|none|null|auto|lambda|\*+|[{\[(].?|\d{1,5}")
#: A traceback shows lines such as ``key = prefix + name``, whose value is no literal.
_CODE = re.compile(r"""\S*\]? = [A-Za-z_.]+(?!\S)|.*?[=:] *([A-Za-z_][\w.]*[(\[]|f["'])""")
_VALUE = (
    r"""(?P<value>"(?:[^"\\\n]|\\.){0,500}"|'(?:[^'\\\n]|\\.){0,500}'"""
    r"|(?:Bearer |Basic |token )?\S{1,500})"
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{2,80})"
#: Each finds a name and its value. Values are looked at ahead, as they may hold further pairs.
_PAIRS = (
    re.compile(rf"(?<![\w-])--?(?P<name>[\w.-]{{2,80}})(?=[ \t]+(?!-){_VALUE})"),
    re.compile(rf"""{_NAME}\\?["']?\]?[ \t]*(?::+=|\?=|=>|[=:])(?![=:])[ \t]*(?={_VALUE})"""),
    re.compile(rf"""["']{_NAME}["'],[ \t]*(?=["'])(?={_VALUE})"""),
)
#: Each has the secret as its last group.
_FORMS = (
    re.compile(r"://[^\s/:@]{0,200}:(\S{1,200})@(?=[\w\[])"),
    re.compile(r"(?:\s-u|--user)[ =]+(\S{0,200}:\S{1,200})"),
    re.compile(r"://([^\s/:@]{16,200})@"),
    re.compile(r"(?i)\b(?:Bearer|Basic) ([\w.~+/=-]{12,})"),
    re.compile(r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z ]*-----|\Z))"),
    re.compile(r"(?:hooks\.slack\.com|/api/webhooks)/([\w/-]{16,})"),
    re.compile(
        r"\b((?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza)(?=[a-z_-]*[A-Z0-9]|[a-z]{30})"
        r"[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
    ),
)
_LONG_WORD = re.compile(r"(?<![\w+=~-])[\w+=~-]{20,}")
#: What comes before a long hexadecimal number that names a commit.
_BEFORE_COMMIT = re.compile(
    r"(?i)(@|(snapshots|blob|tree)/|commit\W{1,3}|revision\W{1,4}|(good|bad)[ =])$"
)
_HOME = re.compile(r"(?:/home|/Users|[A-Z]:\\+Users)[/\\]+[^/\\\s\"']+")


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+|(?<=[A-Za-z])(?=\d)", "_", name).lower().strip("_")
    is_file = words.endswith(("_py", "_weight", "_bias"))  # or a tensor, as in "key.weight: [0]"
    return bool(_SECRET_NAME.search(words)) and not (is_file or _HARMLESS_NAME.search(words))


def _looks_random(word: str) -> bool:
    """Whether digits, capitals and small letters alternate more than they do in any name."""
    if re.search(r"[0-9a-fA-F]{32}", word):
        return len(set(word)) > 8
    changes = len(re.findall(r"(?=\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z])", word))
    separators = len(re.findall(r"[_-]", word))
    return changes - 2 * separators >= len(word) / 4


def _named_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _PAIRS:
        for match in pattern.finditer(text):
            if not _is_secret_name(match["name"]):
                continue
            (start, end), value = match.span("value"), match["value"]
            if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
                start, end = start + 1, end - 1
            elif text[match.start() - 1 : match.start()] in ("?", "&"):
                end = start + len(re.split(r"""[&"']""", value)[0])
            elif _CODE.match(text, match.start(), end):
                continue
            else:
                end = start + len(value.rstrip(",;)}\"'"))
            if start < end and not _HARMLESS_VALUE.fullmatch(text[start:end]):
                yield start, end
    for pattern in _FORMS:
        yield from (match.span(1) for match in pattern.finditer(text))


def _random_spans(text: str) -> Iterator[tuple[int, int]]:
    for match in _LONG_WORD.finditer(text):
        before = text[max(match.start() - 16, 0) : match.start()]
        if _looks_random(match[0]) and not _BEFORE_COMMIT.search(before):
            yield match.span()


def _spellings(secret: str) -> set[str]:
    """The ways that a secret may be written: in JSON, a repr, shell quotes or a URL, or by line."""
    forms = {secret, unquote(secret), quote(secret, safe="", errors="replace")}
    forms |= {json.dumps(secret)[1:-1], repr(secret)[1:-1], secret.replace("'", "'\"'\"'")}
    with contextlib.suppress(ValueError):
        forms.add(json.loads(f'"{secret}"'))
    forms |= {line.strip() for line in secret.splitlines()}
    return {form for form in forms if len(form) >= _SHORTEST}


def read_sources(names: Iterable[str | Path]) -> list[str]:
    """Read those of ``names`` that are small files, and the files where tokens are kept."""
    paths = [str(name).rpartition("=")[2] for name in names]
    home = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    return [
        Path(path).read_text(encoding="utf-8", errors="replace")
        for path in [*paths, ".env", f"{home}/stored_tokens"]
        if os.path.isfile(path)
        and os.access(path, os.R_OK)
        and os.path.getsize(path) <= _SOURCE_LIMIT
    ]


class Scrubber:
    """A function that takes the secrets out of a text.

    ``words`` is a command line, and ``sources`` are any other texts that the run has seen.
    """

    def __init__(self, words: Sequence[str] = (), sources: Iterable[str] = ()) -> None:
        pairs = [*os.environ.items(), *(word.partition("=")[::2] for word in words)]
        pairs += [
            (name, value)
            for name, value in itertools.pairwise(words)
            if name.startswith("-") and "=" not in name and not value.startswith("--")
        ]
        secrets = {value for name, value in pairs if _is_secret_name(name)}
        for text in map(without_control_codes, [*os.environ.values(), *words, *sources]):
            secrets |= {text[start:end] for start, end in _named_spans(text)}
        self._secrets = {form for secret in secrets for form in _spellings(secret)}
        self._words = secrets.intersection(words)

    def command(self, words: Sequence[str]) -> str:
        """The command line, quoted for a shell."""
        masked = (MASK if word in self._words and not word.isdigit() else word for word in words)
        return self(shlex.join(map(self, masked)))

    def __call__(self, text: str) -> str:
        text = without_control_codes(text)
        spans = [*_named_spans(text), *_random_spans(text)]
        for secret in self._secrets.union(text[a:b] for a, b in spans if b - a >= _SHORTEST):
            if secret in text:
                # A plain word is not taken out of longer ones.
                edge = r"\b" if secret.isalpha() else ""
                spans += [m.span() for m in re.finditer(edge + re.escape(secret) + edge, text)]
        parts, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return _without_homes("".join([*parts, text[done:]]))


def _without_homes(text: str) -> str:
    if (cwd := os.getcwd()) != os.sep:
        text = text.replace(cwd + os.sep, "")
    if len(home := str(Path.home())) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    return _HOME.sub("~", text)
