"""A Hub repository as a local folder: its configs, and the headers of its safetensors files.

Each such file is made at its true size with nothing after the header, which takes no disk space,
so the same readers judge it. Other formats have no header that the Hub's client can fetch.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import first_line
from pytest_zero3.weights.base import Damaged
from pytest_zero3.weights.base_config import HUB_NAME
from pytest_zero3.weights.checkpoint import INDEX
from pytest_zero3.weights.discover import may_be_named_weights
from pytest_zero3.weights.formats.files import read_json, refuse

#: The most bytes of weights that are downloaded unasked.
MOST_BYTES = 1_000_000_000
_SECONDS = 30
_ADDRESS = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<folder>(/\w[\w.-]*)*)/?(@(?P<revision>[\w./-]+))?"
)


def is_hub_name(name: str) -> bool:
    """Whether this is ``org/name[/folder][@revision]``, and no path: not even ``org`` exists."""
    is_file = may_be_named_weights(name) or name.endswith(".json")
    return (
        bool(_ADDRESS.fullmatch(name)) and not is_file and not os.path.lexists(name.split("/")[0])
    )


@contextmanager
def mirror(name: str, *, values: bool) -> Iterator[Path]:
    """Yield a temporary folder that stands for the repository. ``values`` downloads the weights."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="zero3-hub-") as scratch:
        try:
            _Repository(name).copy_to(Path(scratch), values)
        except Zero3Error:
            raise
        except ModuleNotFoundError:
            raise refuse(
                name, "no such path; to look on the Hub, pip install huggingface_hub"
            ) from None
        except Exception as error:  # The client's errors have no common class across releases.
            said = f"{type(error).__name__}: {first_line(str(error), 120)}"
            problem = f"no such path, and the Hub did not give it ({said})"
            raise refuse(
                name, f"{problem}; check the name, the network and `hf auth login`"
            ) from None
        yield Path(scratch)


class _Repository:
    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi

        address = _ADDRESS.fullmatch(name)
        assert address is not None
        self._name, self._api, self._repo = name, HfApi(), address["repo"]
        self._folder = PurePosixPath(address["folder"].lstrip("/"))
        info = self._api.model_info(
            self._repo, revision=address["revision"], files_metadata=True, timeout=_SECONDS
        )
        self._revision = info.sha or address["revision"]  # One commit, whatever is pushed meanwhile
        self._sizes = {PurePosixPath(each.rfilename): each.size for each in info.siblings or ()}

    def copy_to(self, target: Path, values: bool) -> None:
        from concurrent.futures import ThreadPoolExecutor

        here = [file for file in self._sizes if file.parent == self._folder]
        weights = [file for file in here if may_be_named_weights(file.name)]
        safe = [file for file in weights if file.suffix == ".safetensors"]
        configs = [
            file
            for file in here
            if file.name in ("config.json", "adapter_config.json")
            or (INDEX.fullmatch(file.name) and not (safe and ".bin." in file.name))
        ]
        if not weights and not any("adapter" in f.name or "index" in f.name for f in configs):
            raise refuse(self._name, f"no weights in it{self._elsewhere()}")
        whole = (safe or weights) if values or not safe else []
        if (size := sum(map(self._size, whole))) > MOST_BYTES:
            raise refuse(
                self._name,
                f"this check needs its {size / 1e9:.1f} GB of weights, past the limit of "
                f"{MOST_BYTES / 1e9:.0f} GB; run `hf download {self._repo}` and check that folder",
            )
        for file in configs + whole:
            (target / file.name).symlink_to(self._download(self._repo, str(file), self._revision))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: self._hollow(file, target), [] if whole else safe))
        self._fetch_base_config(target / "adapter_config.json")

    def _elsewhere(self) -> str:
        folders = (file.parent for file in self._sizes if may_be_named_weights(file.name))
        return next((f"; give a folder of it, such as {self._repo}/{each}" for each in folders), "")

    def _download(self, repo: str, file: str, revision: Any) -> str:
        return str(self._api.hf_hub_download(repo, file, revision=revision))

    def _size(self, file: PurePosixPath) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if (size := self._sizes[file]) is None:
            url = hf_hub_url(self._repo, str(file), revision=self._revision)
            size = get_hf_file_metadata(url).size
        return int(size or 0)

    def _hollow(self, file: PurePosixPath, target: Path) -> None:
        from huggingface_hub.utils import SafetensorsParsingError

        size, header = self._size(file), b""
        # A file without a header is left as zeros, which its reader calls damaged.
        with suppress(SafetensorsParsingError):
            if size >= 8:
                header = self._header(file, size)
        with open(target / file.name, "wb") as hollow:
            hollow.write(header)
            hollow.truncate(size)

    def _header(self, file: PurePosixPath, size: int) -> bytes:
        parse = self._api.parse_safetensors_file_metadata
        parsed = parse(self._repo, str(file), revision=self._revision)
        tensors = parsed.tensors
        listed = {"__metadata__": parsed.metadata} if parsed.metadata else {}
        listed |= {
            key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
            for key, each in tensors.items()
        }
        text = json.dumps(listed, separators=(",", ":"), ensure_ascii=False).encode()
        # The client does not tell the header's length. In a whole file it is what the data leave,
        # give or take padding and spaces.
        data = max((each.data_offsets[1] for each in tensors.values()), default=0)
        if size - 8 - data <= 2 * len(text) + 8:
            text = text.ljust(size - 8 - data)
        return len(text).to_bytes(8, "little") + text

    def _fetch_base_config(self, adapter_config: Path) -> None:
        """Put the base model's config in the cache, if the Hub has it."""
        with suppress(Damaged, OSError, ValueError):
            config = read_json(adapter_config)
            base = str(config.get("base_model_name_or_path"))
            if config.get("base_model_name_or_path") and HUB_NAME.fullmatch(base):
                self._download(base, "config.json", config.get("revision"))
