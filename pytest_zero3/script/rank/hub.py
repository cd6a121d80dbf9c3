"""Keeps a tiny run from creating, changing or deleting anything on the Hub.

The usual calls do nothing, so that the script goes on. `sitecustomize` refuses any other write from
Python, and `safety.confine` keeps other programs from connecting.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.rank.journal import note, take_first
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.script.safety.startup import sitecustomize

_WRITER = re.compile(r"(create|delete|upload|preupload|update|move)_\w+")
_NOTHING_SENT = "nothing is uploaded, as a twin must not replace a real model"


def install(ledger: Ledger) -> None:
    patching.edit("screen-requests")(lambda *_: sitecustomize.install(str(ledger.refusals_file)))
    _tell_programs(ledger)
    patching.edit("skip-hub-writes")(_skip_writers)
    patching.wrap("skip-dataset-push")(lambda *_: note(_NOTHING_SENT))
    patching.wrap("skip-stream-push")(lambda *_: note(_NOTHING_SENT))
    patching.wrap("keep-hub-token")(_keep_token)
    patching.wrap("no-wandb")(_without_wandb)

    @patching.wrap("empty-model-card")
    def card(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "repo_id_or_path")
        return cls("---\ntags: []\n---\n") if name in _created else wrapped(name, *args, **kwargs)


def _keep_token(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    note("the stored Hub token stays as it is")
    if token := take_first(args, kwargs, "token")[0]:
        os.environ.setdefault("HF_TOKEN", str(token))  # A gated model's config needs it.


def _without_wandb(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return wrapped(*args, **kwargs | {"mode": "disabled"}) if wrapped.__name__ == "init" else True


def _tell_programs(ledger: Ledger) -> None:
    paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ[sitecustomize.REFUSALS_VARIABLE] = str(ledger.refusals_file)
    # transformers would ask a Space to open a pull request on a model that lacks safetensors.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    os.environ["WANDB_MODE"] = "disabled"  # A script may start that tracker by itself.
    os.environ["DO_NOT_TRACK"] = "1"  # axolotl would report the run and its errors.
    # Without this `git status`, which trackers run, rewrites the index.
    os.environ["GIT_OPTIONAL_LOCKS"] = "0"
    count = int(os.environ.get("GIT_CONFIG_COUNT", 0))
    for number, prefix in enumerate(["https://", "http://", "ssh://", "git@"], count):
        os.environ[f"GIT_CONFIG_KEY_{number}"] = "url.no-push-in-a-tiny-run://.pushInsteadOf"
        os.environ[f"GIT_CONFIG_VALUE_{number}"] = prefix
        os.environ["GIT_CONFIG_COUNT"] = str(number + 1)


#: The repositories that the script believes it has created.
_created: set[str] = set()


def _skip_writers(module: Any, _: list[str]) -> None:
    def skipped(original: Any) -> Any:
        @functools.wraps(original)
        def skip(self: Any, *args: Any, **kwargs: Any) -> Any:
            note(_NOTHING_SENT)
            if original.__name__ != "create_repo":
                return None
            name = str(take_first(args, kwargs, "repo_id")[0])
            _created.add(name := name if "/" in name else f"tiny-run/{name}")
            return module.RepoUrl(f"{self.endpoint}/{name}", endpoint=self.endpoint)

        return skip

    for name in filter(_WRITER.fullmatch, list(vars(module.HfApi))):
        setattr(module.HfApi, name, skipped(getattr(module.HfApi, name)))
        # The module's functions are methods that were bound while it was imported.
        if hasattr(module, name):
            setattr(module, name, getattr(module.api, name))
