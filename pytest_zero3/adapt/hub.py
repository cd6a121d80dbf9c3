"""Keeps a tiny run from creating, changing or deleting anything on the Hub.

The usual calls do nothing, so that the script goes on. `startup.sitecustomize` refuses any other
write from Python, and `confine` keeps other programs from connecting.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from wrapt import register_post_import_hook

from pytest_zero3.adapt.journal import note, patch, take_first
from pytest_zero3.adapt.ledger import Ledger
from pytest_zero3.adapt.startup import sitecustomize

_WRITER = re.compile(r"(create|delete|upload|preupload|update|move)_\w+")
_DATA_SETS = {
    "datasets.arrow_dataset": ["Dataset"],
    "datasets.iterable_dataset": ["IterableDataset"],
    "datasets.dataset_dict": ["DatasetDict", "IterableDatasetDict"],
}
_NOTHING_SENT = "nothing is uploaded, as a twin must not replace a real model"


def install(ledger: Ledger) -> None:
    sitecustomize.install(str(ledger.refusals_file))
    _tell_programs(ledger)
    register_post_import_hook(_skip_writers, "huggingface_hub.hf_api")
    for module, classes in _DATA_SETS.items():
        for name in classes:
            patch(module, f"{name}.push_to_hub")(lambda *_: note(_NOTHING_SENT))
    for name in ("login", "interpreter_login", "notebook_login", "logout"):
        patch("huggingface_hub._login", name)(_keep_token)

    @patch("huggingface_hub.repocard", "RepoCard.load")
    def card(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "repo_id_or_path")
        return cls("---\ntags: []\n---\n") if name in _created else wrapped(name, *args, **kwargs)


def _keep_token(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    note("the stored Hub token stays as it is")
    if token := take_first(args, kwargs, "token")[0]:
        os.environ.setdefault("HF_TOKEN", str(token))  # A gated model's config needs it.


def _tell_programs(ledger: Ledger) -> None:
    paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ[sitecustomize.REFUSALS_VARIABLE] = str(ledger.refusals_file)
    # transformers would ask a Space to open a pull request on a model that lacks safetensors.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    # Without this `git status`, which trackers run, rewrites the index.
    os.environ["GIT_OPTIONAL_LOCKS"] = "0"
    count = int(os.environ.get("GIT_CONFIG_COUNT", 0))
    for number, prefix in enumerate(["https://", "http://", "ssh://", "git@"], count):
        os.environ[f"GIT_CONFIG_KEY_{number}"] = "url.no-push-in-a-tiny-run://.pushInsteadOf"
        os.environ[f"GIT_CONFIG_VALUE_{number}"] = prefix
        os.environ["GIT_CONFIG_COUNT"] = str(number + 1)


#: The repositories that the script believes it has created.
_created: set[str] = set()


def _skip_writers(module: Any) -> None:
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


def is_screened(pid: int, ledger: Ledger) -> bool:
    """Whether `sitecustomize` looks at that process's requests."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if descriptor.readlink() == ledger.refusals_file:
                return True
    return False


def leads_to_hub(address: str, port: int) -> bool:
    """Whether this is a Hub's address, or that of a proxy, behind which there is no telling."""
    proxies = [url for scheme, url in urllib.request.getproxies().items() if scheme != "no"]
    for url in [*sitecustomize.hubs(), *proxies]:
        place = urlsplit(url if "://" in url else f"http://{url}")
        if port in ([place.port] if place.port else [22, 80, 443]):
            with contextlib.suppress(OSError):
                if any(each[4][0] == address for each in socket.getaddrinfo(place.hostname, port)):
                    return True
    return False
