"""The conditions under which a model is built from a stranger's config.

It runs no code that the config names, uses no network, joins no ZeRO collective, prints nothing,
draws no random number of the caller's, and stops if it grows absurdly large.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.unsharded import switched, unsharded

MOST_LAYERS = 10_000
MOST_LABELS = 1_000_000
#: How many more parameters than the checkpoint has tensors a model may have.
SPARE_PARAMETERS = 20_000

_COUNT = re.compile(r"(^|_)(layers?|blocks|experts|depths?)$")
#: Settings that name code to import or to fetch. None of them changes a tensor's name or shape.
_NAMES_CODE = re.compile(
    r"auto_map|custom_pipelines|trust_remote_code|use_pretrained_backbone|megatron_config"
    r"|_?(attn|experts)_implementation\w*|kernel_config"
)


class Unchecked(Exception):
    """The libraries cannot say which keys are due. The message says why."""


class Absurd(Zero3Error):
    """The config asks for a model too large to be worth building."""

    def __init__(self, what: str) -> None:
        super().__init__(f"its config asks for {what}; correct the config, or use --quick")


def harmless(config: Any, depth: int = 0) -> Any:
    """Copy a config without the settings that name code. Raises if a count in it is absurd."""
    if depth > 32:
        raise Absurd("settings nested more than 32 deep")
    if isinstance(config, list):
        return [harmless(each, depth + 1) for each in config]
    if not isinstance(config, dict):
        return config
    for name, value in config.items():
        most = MOST_LABELS if name == "num_labels" else _COUNT.search(name) and MOST_LAYERS
        for each in value if isinstance(value, list) else [value]:
            if most and isinstance(each, int | float) and each > most:
                raise Absurd(f"{name[:40]}={each:.6g}, past the limit of {most:,}")
    return {k: harmless(v, depth + 1) for k, v in config.items() if not _NAMES_CODE.fullmatch(k)}


@contextmanager
def quietly() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def building(what: str, tensors: int) -> Iterator[None]:
    """Build on the meta device, for a checkpoint of so many tensors. A failure is `Unchecked`."""
    import torch

    made, most = count(), SPARE_PARAMETERS + 4 * tensors

    def limit(*_: object) -> None:
        if next(made) > most:
            raise Absurd(f"more than {most:,} parameters, for {tensors:,} tensors saved")

    try:
        with ExitStack() as stack:
            stack.enter_context(quietly())
            stack.enter_context(unsharded())
            stack.enter_context(switched("huggingface_hub.constants", "HF_HUB_OFFLINE", True))
            stack.enter_context(switched("transformers.utils.hub", "_is_offline_mode", True))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            hooks = torch.nn.modules.module
            stack.enter_context(hooks.register_module_parameter_registration_hook(limit))
            stack.enter_context(torch.device("meta"))
            yield
    except (Absurd, Unchecked):
        raise
    except Exception as error:  # A constructor given odd values may raise anything.
        said = " ".join(str(error).split()).partition(". ")[0][:160]
        raise Unchecked(f"{what} cannot be built here ({type(error).__name__}: {said})") from None
