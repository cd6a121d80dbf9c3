"""The markers and the processor with which a tiny model takes images."""

from __future__ import annotations

import inspect
import re
from importlib import import_module
from typing import Any

from pytest_zero3.tiny.tokenizer import UNK

#: How each family spells its markers, which frameworks take for granted. Others are as ``<image>``.
_SPELLINGS = {
    "qwen2_5_omni": {
        "vision_start": "<|vision_bos|>",
        "vision_end": "<|vision_eos|>",
        "audio_start": "<|audio_bos|>",
        "audio_end": "<|audio_eos|>",
        **{name: f"<|{name.upper()}|>" for name in ("image", "video", "audio")},
    },
    "qwen": {
        **{f"{a}_{b}": f"<|{a}_{b}|>" for a in ("vision", "audio") for b in ("start", "end")},
        **{name: f"<|{name}_pad|>" for name in ("image", "video", "audio")},
    },
    "gemma4": {
        "boi": "<|image>",
        "eoi": "<image|>",
        "boa": "<|audio>",
        "eoa": "<audio|>",
        **{name: f"<|{name}|>" for name in ("image", "video", "audio")},
    },
    "gemma3": {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    "glm": {
        "image_start": "<|begin_of_image|>",
        "image_end": "<|end_of_image|>",
        "image": "<|image|>",
        "video": "<|video|>",
    },
    "llama4": {"boi": "<|image_start|>", "eoi": "<|image_end|>", "image": "<|patch|>"},
    "internvl": {"image": "<IMG_CONTEXT>"},
    "minicpm": {name: f"<|{name}_pad|>" for name in ("image", "video")},
    "mllama": {"image": "<|image|>"},
    "mistral": {"image": "[IMG]"},
}
#: The markers that a processor needs and no config has an id for, by the tokenizer's name for each.
UNNUMBERED = {
    "llama4": {"fake_image": "<|image|>"},
    "internvl": {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    },
}
#: The types whose processors one borrows, in releases that list none for it.
_LENDERS = {"_omni": ("qwen2_vl", "whisper"), "internvl": ("got_ocr2",), "glm": ("glm46v",)}
#: Older releases leave these to config.json.
_QWEN_IDS = {"vision_start": 151652, "vision_end": 151653, "image": 151655, "video": 151656}
_OMNI_IDS = _QWEN_IDS | {"audio_end": 151648}
_MARKER = re.compile(r"(?!pad|eos|bos|decoder_start)(\w+)_token_(?:id|index)")
_ASKED = re.compile(r"attribute '?(\w+)_token(_id)?\b")
_SPELT = re.compile(r"(?!pad|eos|bos|unk|_)\w+_token")
#: The settings of a config that answer an argument of another name.
_ALIASES = {
    "merge_size": ("spatial_merge_size",),
    "image_seq_length": ("mm_tokens_per_image",),
    "max_image_tiles": ("max_num_tiles",),
}
_MOST_PIXELS = 64 * 64


def core(config: Any) -> Any:
    """The part of a config that reads text and media. Qwen-Omni's other parts only speak."""
    return getattr(config, "thinker_config", None) or config


def has_vision(config: Any) -> bool:
    return getattr(core(config), "vision_config", None) is not None


def add_markers(config: Any, real: Any) -> dict[str, tuple[str, int]]:
    """Give a tiny config the real one's ids for media, and return each one's text and id by name.

    The ids are real because ms-swift has them in its code.
    """
    kind, config, real = config.model_type, core(config), core(real)
    ids = dict(_OMNI_IDS if "_omni" in kind else _QWEN_IDS if kind.startswith("qwen2") else {})
    settings = {f"{name}_token_id": number for name, number in ids.items()}
    for setting, number in vars(real).items():
        if (match := _MARKER.fullmatch(setting)) and type(number) is int and number > UNK:
            ids[match[1]] = settings[setting] = number
    vars(config).update(settings)
    return {name: (spelling(kind, name), number) for name, number in ids.items()}


def spelling(kind: str, name: str) -> str:
    spellings = next((each for family, each in _SPELLINGS.items() if kind.startswith(family)), {})
    return spellings.get(name, f"<{name}>")


def unnumbered(config: Any) -> list[str]:
    """The media whose ids this type's config leaves to a published config.json."""
    settings = vars(core(config))
    return [name for name in ("image", "video") if settings.get(f"{name}_token_id", 0) is None]


def asked_for(error: Exception) -> str | None:
    """The marker that a processor has missed in its tokenizer."""
    match = _ASKED.search(str(error))
    return match[1] if match else None


def spelt_by(processor: Any) -> dict[str, str]:
    """The markers that a processor puts into texts, by name."""
    names = (name for name in dir(processor) if _SPELT.fullmatch(name))
    found = {name.removesuffix("_token"): getattr(processor, name, None) for name in names}
    texts = {name: getattr(each, "content", each) for name, each in found.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str) and len(text) > 1}


def build_processor(config: Any, tokenizer: Any) -> Any:
    """The type's own processor, with the sizes of this config. It raises where there is none."""
    import transformers

    kind, config, table = type(config).model_type, core(config), transformers.PROCESSOR_MAPPING
    kin = _kin(kind)
    cls = table[next((each for each in kin if each in table), kin[0])]
    attributes = cls.get_attributes() if hasattr(cls, "get_attributes") else cls.attributes
    if hasattr(cls, "tokenizer_class"):  # or it would insist on its family's own
        cls.tokenizer_class = "AutoTokenizer"
    parts = {name: _part(name, kind, config) for name in attributes if name != "tokenizer"}
    takes = inspect.signature(cls).parameters
    arguments = _answers(takes, config)
    if "num_additional_image_tokens" in takes:  # CLIP's class token
        arguments["num_additional_image_tokens"] = int("clip" in config.vision_config.model_type)
    counts = takes.keys() & {"num_image_tokens", "image_seq_len", "image_seq_length"}
    for name in counts if hasattr(config.vision_config, "image_size") else ():
        stated = None if hasattr(config, "downsample_ratio") else arguments.get(name)
        arguments[name] = stated or _tokens_per_image(config)
    if perceiver := getattr(config, "perceiver_config", None):
        arguments["image_seq_len"] = perceiver.resampler_n_latents
    processor = cls(tokenizer=tokenizer, **parts, **arguments)
    processor.chat_template = tokenizer.chat_template = _template(processor, tokenizer)
    return processor


def _tokens_per_image(config: Any) -> int:
    vision = config.vision_config
    side, patch = (_first(getattr(vision, name)) for name in ("image_size", "patch_size"))
    share = getattr(config, "downsample_ratio", 1) / getattr(config, "scale_factor", 1)
    return int((side // patch * share) ** 2)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) else value


def _answers(names: Any, config: Any) -> dict[str, Any]:
    """What the config, or that of its vision part, has for these arguments."""
    settings = vars(config) | vars(config.vision_config)
    found = {
        name: settings[key] for name in names for key in _ALIASES.get(name, ()) if key in settings
    }
    simple = (name for name in names if type(settings.get(name)) in (int, str, list))
    return {name: settings[name] for name in simple} | found


def _part(name: str, kind: str, config: Any) -> Any:
    """An image processor, a video processor or a feature extractor."""
    module = name.replace("processor", "processing").replace("extractor", "extraction")
    auto = import_module(f"transformers.models.auto.{module}_auto")
    table = getattr(auto, f"{name.upper()}_MAPPING")
    if kind == "llama4":  # transformers 4 lists a slow one too, which does not exist.
        found: Any = import_module("transformers").Llama4ImageProcessorFast
    else:
        found = next(table[each] for each in _kin(kind) if each in table)
    # A table may give a class for each backend.
    choices = (
        found.values() if isinstance(found, dict) else found if type(found) is tuple else [found]
    )
    cls = next(filter(None, choices))
    usual = cls().to_dict()
    values = _answers(usual, config)
    if bins := getattr(getattr(config, "audio_config", None), "num_mel_bins", None):
        values |= {"feature_size": bins} if "feature_size" in usual else {}
    side = _first(getattr(config.vision_config, "image_size", None))
    for key in usual.keys() & {"size", "crop_size", "max_image_size"}:
        edges = {} if isinstance(usual[key], int) else dict(usual[key] or {})
        if not (size := {edge: each for edge, each in edges.items() if each}):
            continue
        if "merge_size" in usual:  # Its sizes are counts of pixels.
            values[key] = {edge: min(each, _MOST_PIXELS) for edge, each in size.items()}
        elif side:
            values[key] = dict.fromkeys(size, side)
    values |= {key: _MOST_PIXELS for key in usual.keys() & {"max_pixels"} if usual[key]}
    if config.model_type == "paligemma":
        values["image_seq_length"] = _tokens_per_image(config)
    return cls(**values)


def _kin(kind: str) -> list[type]:
    """The config class of this type, and then those whose processors it borrows."""
    known = import_module("transformers").CONFIG_MAPPING
    lenders = (each for part, kinds in _LENDERS.items() if part in kind for each in kinds)
    kinds = [kind, kind.removesuffix("_moe"), *lenders]
    return [known[each] for each in kinds if each in known]


def _template(processor: Any, tokenizer: Any) -> str:
    """A chat template for messages of text, or of parts that may be images."""
    before, after = (
        next(filter(None, (getattr(tokenizer, f"{each}_{end}_token", None) for each in kinds)), "")
        for end, kinds in (("start", ("vision", "image")), ("end", ("vision", "image")))
    )
    is_gemma3 = type(processor).__name__ == "Gemma3Processor"  # It expands the first marker.
    token = getattr(processor, "boi_token" if is_gemma3 else "image_token", "")
    image = before + getattr(token, "content", token) + after
    return (
        "{% for message in messages %}{{ message.role }} "
        "{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}"
        f"{{% if 'image' in part.type %}}{image}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
    )
