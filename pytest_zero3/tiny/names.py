"""The type of a model whose config cannot be had, from its name or from the code that loads it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable

#: Families whose names are not those of their types.
_OTHER_NAMES = {
    "qwen": "qwen2",
    "qwq": "qwen2",
    "phi4": "phi3",
    "vicuna": "llama",
    "tinyllama": "llama",
    "codellama": "llama",
    "smollm": "llama",
    "zephyr": "mistral",
    "pythia": "gpt_neox",
    "bloomz": "bloom",
}
#: Releases whose names spell out another type than theirs, or none. The first that fits is taken.
_RELEASES = {
    r"llama-?3\.2-\d+b-vision": "mllama",
    r"llava-v1\.6": "llava_next",
    r"gemma-3-(1b|270m)": "gemma3_text",
    r"medgemma": "gemma3",
    r"glm-4\.1v": "glm4v",
    r"glm-4\.[56]v": "glm4v_moe",
    r"glm-4\.[5-7](?!-flash)": "glm4_moe",
    r"glm-5": "glm_moe_dsa",
    r"qwen3\.[6-8]": "qwen3_5",
    r"mistral-small-3\.[12]": "mistral3",
    r"codestral-22b|devstral|ministral-8b": "mistral",
    r"deepseek-coder-v2": "deepseek_v2",
    r"deepseek-r1(?!.*(qwen|llama))|kimi-k2(?!\.)": "deepseek_v3",
    r"hunyuan-a13b": "hunyuan_v1_moe",
    r"hunyuan-[\d.]+b": "hunyuan_v1_dense",
    r"command-r(?!7b)|aya-expanse": "cohere",
    r"xls-?r|\bmms-\d": "wav2vec2",
    r"qvq": "qwen2_vl",
    r"bge-(m3|reranker-(base|large|v2-m3))|multilingual-e5": "xlm-roberta",
    r"\b(bge|e5|gte|m3e|piccolo2?|stella|text2vec)-(small|base|large)|minilm-l\d": "bert",
}
#: Words that turn a family into another type, wherever they stand in the name.
_VARIANTS = {"moe", "vl", "omni", "next", "audio"}
#: As in 7B or 0.5b. Otherwise gemma-2b would be a gemma2.
_SIZE = re.compile(r"(?<![a-z\d.])(\d+x)?\d+(\.\d+)?[bm](?![a-z])")
_ACTIVE_SIZE = re.compile(r"(?<![a-z])a\d+(\.\d+)?b(?![a-z])")
_BILLIONS = re.compile(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?)b\d?(?![a-z\d])", re.IGNORECASE)
#: The usual width of a dense model, by the billions of parameters that it has at most.
_WIDTHS = {0.8: 1024, 2.5: 2048, 3.9: 3072, 5: 2560, 11: 4096, 33: 5120, 200: 8192, 2000: 16384}
#: The families that tie those weights up to so many billion parameters, unlike their types.
_TIED = {
    r"qwen-?1\.5": 0.5,
    r"qwen-?[23]": 4,
    r"llama-?3\.2": 3,
    r"smollm|phi-4-mini": math.inf,
}
_INNER = {r"llama-?3\.2-1b": 4, r"llama-?3(\.[13])?-(8|70)b|llama-?2-70b": 3.5}
_FAMILY = re.compile(r"\b(\w+?)(?:For[A-Z]\w+|(?:LMHead)?Model|Config)\.from_pretrained\(")
_USUAL = [
    ("ForCausalLM", "llama"),
    ("ForSeq2SeqLM", "t5"),
    ("For(MaskedLM|TokenClassification)", "bert"),
    (r"\.embeddings\b|pooler_output|last_hidden_state\[:, ?0\b", "bert"),
    ("AutoTokenizer", "llama"),
]


def guess_type(name: str, types: Iterable[str]) -> str | None:
    """The one of ``types`` that the last part of ``name`` to tell of any spells out most fully."""
    known = {re.sub(r"[\W_]", "", each): each for each in types}
    known = {word: each for word, each in _OTHER_NAMES.items() if each in known.values()} | known
    for part in reversed(re.split(r"[/\\]", name.lower())):
        if part == "opt":  # the folder
            continue
        words = re.findall(r"[a-z]+|\d+|\|", _SIZE.sub("|", part))
        runs = ["".join(words[a : a + n]) for a in range(len(words)) for n in range(1, 6)]
        listed = (each for pattern, each in _RELEASES.items() if re.search(pattern, part))
        spelt = (known[run] for run in sorted(runs, key=len, reverse=True) if run in known)
        if found := next((each for each in (*listed, *spelt) if each in known.values()), None):
            said = _VARIANTS & {*words, "moe" if _ACTIVE_SIZE.search(part) else ""}
            return _variant(found, said, known.values())
    return None


def _variant(family: str, said: set[str], types: Iterable[str]) -> str:
    """The type that adds the most of these words to the family's, and no other."""
    own = set(family.split("_"))
    fitting = (each for each in types if own <= set(each.split("_")) <= own | said)
    return max(family, *fitting, key=len)


def count_in_name(name: str) -> int | None:
    """The number of parameters that a name such as ``Qwen2.5-0.5B`` or ``Mixtral-8x7B`` states."""
    found = _BILLIONS.search(name)
    return round(int(found[1] or 1) * float(found[2]) * 1e9) if found else None


def width_in_name(name: str) -> int | None:
    """None where the name states no size, or that of a mixture of small experts."""
    if not (found := _BILLIONS.search(name)) or _ACTIVE_SIZE.search(name.lower()):
        return None
    return next((width for most, width in _WIDTHS.items() if float(found[2]) <= most), None)


def inner_factor(name: str) -> float | None:
    """How many times wider the MLP is than the model, where its type's default is not so."""
    return next((each for sign, each in _INNER.items() if re.search(sign, name.lower())), None)


def is_tied(name: str) -> bool:
    """Whether it is one of the small releases that share the embeddings with the head."""
    found = _BILLIONS.search(name)
    billions = float(found[2]) if found else math.inf
    family = (most for pattern, most in _TIED.items() if re.search(pattern, name.lower()))
    return billions <= next(family, 0)


def has_experts(name: str) -> bool:
    """Whether the last part of the name says so, as in ``Qwen1.5-MoE`` or ``30B-A3B``."""
    last = re.split(r"[/\\]", name.lower().rstrip("/\\"))[-1]
    return bool(_ACTIVE_SIZE.search(last) or "moe" in re.findall("[a-z]+", last))


def is_reward_model(name: str) -> bool:
    """Of published models only, as a local folder may hold a language model and a value head."""
    words = r"reward|rm|\w+ForSequenceClassification"
    return bool(re.fullmatch(rf"(?i)[\w-]+/([^/]*[-_])?({words})([-_][^/]*)?", name))


def labels_of(name: str) -> tuple[str, ...]:
    """Those of a sentiment classifier, which RLHF examples look up by name for a reward."""
    is_of_sentiment = re.search(r"(?i)bert[^/]*[-_](imdb|sst-?2)\b|sentiment-\w*bert", name)
    return ("NEGATIVE", "POSITIVE") if is_of_sentiment else ()


def type_loaded_by(source: str, types: Collection[str]) -> str | None:
    """The type of the first class that this code loads, or else the usual one for its task."""
    own = (guess_type(family, types) for family in _FAMILY.findall(source))
    usual = (each for task, each in _USUAL if re.search(task, source))
    return next((each for each in (*own, *usual) if each in types), None)
