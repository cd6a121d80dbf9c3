"""Plans the folder of a peft run: each adapter's tensors, under the names that peft loads."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plural
from pytest_zero3.weights.base import FLOATS, Damaged
from pytest_zero3.weights.base_config import config_of
from pytest_zero3.weights.derived import derive, prompt_tensors
from pytest_zero3.weights.formats.files import refuse
from pytest_zero3.weights.formats.safetensors_file import read_safetensors
from pytest_zero3.weights.loading.adapters import PREFIX, prompt_encoder
from pytest_zero3.weights.loading.isolation import Unchecked
from pytest_zero3.weights.names import INPUT_EMBEDDING, OUTPUT_EMBEDDING
from pytest_zero3.weights.peft_names import (
    LORA_HALF,
    PROMPT,
    PROMPT_ENCODER,
    adapter_in,
    saved_name,
)
from pytest_zero3.weights.recovery import is_anothers
from pytest_zero3.weights.rescue.beside import ADAPTER_CONFIG, Beside, Config
from pytest_zero3.weights.rescue.plan import Entries, Entry, Export, FolderPlan
from pytest_zero3.weights.rescue.source import Source, under

_FILE = "adapter_model.safetensors"
#: Where the keys of a PeftModel start, inside whatever module holds it.
_PEFT_MODEL = re.compile(rf"(?:^|(?<=\.))(?:base_model\.model\.|{PROMPT_ENCODER}\.)")


def is_peft_run(entries: Entries, beside: Beside, source: Source) -> bool:
    if beside.model and not beside.adapters and not any(map(_PEFT_MODEL.search, entries)):
        return any(".base_layer." in key for key in entries)  # LoRA may be built into a model.
    has_names = any(_PEFT_MODEL.search(key) or saved_name(key) != key for key in entries)
    return has_names or (bool(beside.adapters) and (source.weights.is_adapter or not beside.model))


def plan_adapters(
    entries: Entries,
    beside: Beside,
    source: Source,
    base: Mapping[str, Any] | None,
    notes: list[str],
) -> FolderPlan:
    entries, outside = _inside_peft_model(entries)
    configs = _configs(entries, beside, source)
    run = _Run(entries, source, list(configs), base, notes)
    kinds = " and ".join(dict.fromkeys(str(each.values["peft_type"]) for each in configs.values()))
    plan = FolderPlan("", lambda out: f"PeftModel.from_pretrained(base_model, {str(out)!r})")
    plan.files = beside.companions()
    tensors = {name: run.adapter(name, config) for name, config in configs.items()}
    for name in [name for name in tensors if not tensors[name]]:
        if len(tensors) == 1:
            problem = f"it holds no tensor of the {kinds} adapter in {configs[name].path}"
            raise refuse(source.path, f"{problem}; give --config NAME=FILE, or --plain")
        notes.append(f"the adapter {name!r} was frozen, and so is not in the rank files")
        del tensors[name]
    for name, held in tensors.items():
        folder = Path() if name == "default" or len(tensors) == 1 else Path(name)
        plan.exports.append(Export(folder / _FILE, held, configs[name].values))
        plan.files[folder / ADAPTER_CONFIG] = configs[name].text()
    plan.what = plural(len(tensors), f"{kinds} adapter")
    plan.add_other({key: each for key, each in outside.items() if run.was_trained(each)}, notes)
    return plan


def _inside_peft_model(entries: Entries) -> tuple[Entries, Entries]:
    starts = {key[: match.start()] for key in entries if (match := _PEFT_MODEL.search(key))}
    if len(starts) > 1:
        choices = " or ".join(f"--prefix {each}" for each in sorted(starts - {""}))
        raise Zero3Error(f"it holds several peft models; choose one with {choices}")
    if not starts:  # transformers' own add_adapter() has no PeftModel, but saves as if it had.
        return {key if key == PROMPT else PREFIX + key: e for key, e in entries.items()}, {}
    return under(entries, starts.pop())


def _configs(entries: Entries, beside: Beside, source: Source) -> dict[str, Config]:
    """Pair each adapter's name with its config."""
    configs = {name: each for name, each in beside.adapters.items() if name}
    names = dict.fromkeys(filter(None, map(adapter_in, entries)))
    if source.weights.is_adapter:
        _require_own_tensors(source, list(names))
        configs = {name: each for name, each in configs.items() if name in names}
    nameless = [name for name in names if name not in configs]
    if "" in beside.adapters:
        if "default" in nameless or not (nameless or "default" in configs):
            configs = {"default": beside.adapters[""], **configs}
        elif len(nameless) == 1:
            configs[nameless[0]] = beside.adapters[""]
    if lacking := [name for name in names if name not in configs] or (
        [] if configs else ["default"]
    ):
        which = f"{lacking[0]}=" if len(names) > 1 else ""
        raise refuse(
            source.path,
            f"it holds the peft adapter {lacking[0]!r}{_known_of(entries, lacking[0])}, but no "
            f"{ADAPTER_CONFIG}, without which its scaling cannot be known; call save_pretrained() "
            f"on the peft config that you trained with and give --config {which}FOLDER, or use "
            "--plain",
        )
    if odd := [name for name in configs if name.startswith(".") or "/" in name]:
        raise refuse(source.path, f"{odd[0]!r} cannot be a folder's name; give --plain")
    return configs


def _require_own_tensors(source: Source, names: list[str]) -> None:
    """A saver that finds a frozen adapter missing may write the trained one into its folder."""
    if names and all(is_anothers(source.folder, name) for name in names):
        folder = source.folder.resolve()
        problem = f"it holds the tensors of the adapter {names[0]!r}, not those of {folder.name!r}"
        raise refuse(source.path, f"{problem}; copy that adapter from where it was loaded")


def _known_of(entries: Entries, adapter: str) -> str:
    halves = {
        match["layer"].rpartition(".")[2]: entry.spec.shape[0]
        for key, entry in entries.items()
        if adapter_in(key) == adapter and (match := LORA_HALF.fullmatch(saved_name(key, adapter)))
        if match["half"] == "A" and entry.spec.shape
    }
    ranks = " and ".join(map(str, sorted(set(halves.values()))))
    return f" (LoRA of rank {ranks} on {', '.join(sorted(halves)[:8])})" if halves else ""


def _is_embedding(key: str) -> bool:
    plain = key.replace(".token_adapter", "").replace(".base_layer", "")
    return bool(INPUT_EMBEDDING.search(plain) or OUTPUT_EMBEDDING.search(plain))


@dataclass
class _Run:
    """The tensors of a PeftModel, which its adapters share."""

    entries: Entries
    source: Source
    names: list[str]
    base: Mapping[str, Any] | None
    notes: list[str]

    def was_trained(self, entry: Entry) -> bool:
        return entry.key in self.source.weights.trained or not self.source.weights.is_raw

    def adapter(self, name: str, config: Config) -> Entries:
        """Its tensors under their saved names. There are none if it was left out of the save."""
        if self.source.weights.is_adapter:
            return {saved_name(key, name): each for key, each in self.entries.items()}
        own = self._own(name, config.values)
        of_the_base = {
            key: each
            for key, each in self.entries.items()
            if all(saved_name(key, other) == key for other in self.names)
            and ".original_module." not in key
            and not key.startswith((f"{PROMPT_ENCODER}.", "word_embeddings."))
        }
        trains_biases = config.values.get("bias") == "all"
        trained = {
            key: each
            for key, each in of_the_base.items()
            if each.key in self.source.weights.trained
            or (not self.source.weights.is_raw and trains_biases and key.endswith(".bias"))
        }
        if not own and (len(self.names) > 1 or not trained):
            return {}
        embeddings = {key: each for key, each in of_the_base.items() if _is_embedding(key)}
        held = own | trained | self._embeddings(embeddings, config)
        held = self._from_export(config, held) | held
        is_drawn = (
            config.values["peft_type"] == "SHIRA" and config.values.get("random_seed") is None
        )
        if is_drawn and not any(key.endswith(".shira_indices") for key in held):
            problem = "SHiRA's mask was drawn without a seed, and rank files do not hold it"
            raise refuse(self.source.path, f"{problem}; give --config a save of this same run")
        return held

    def _own(self, name: str, config: Mapping[str, Any]) -> Entries:
        home = f"{PROMPT_ENCODER}.{name}."
        own = {
            key if config["peft_type"] == "SHADOW" else saved: each
            for key, each in self.entries.items()
            if (saved := saved_name(key, name)) != key and not key.startswith(home)
        }
        # Some methods give every layer one bank of vectors, which is saved once, from the tuner.
        banks = {key.split(".")[1] for key in own if key.count(".") == 1}
        own = {k: e for k, e in own.items() if k.count(".") == 1 or k.split(".")[-1] not in banks}
        if config["peft_type"] == "ADALORA" or config.get("save_only_topk_weights"):
            self.source.require(own.values())
            tensors = {key: each.load() for key, each in own.items()}
            derive(name, SimpleNamespace(**{"rank_pattern": None, **config}), {}, tensors)
            own = {key: Entry.computed(each) for key, each in tensors.items()}
        if encoder := {key: each for key, each in self.entries.items() if key.startswith(home)}:
            own |= self._prompt(name, config, encoder)
        return own

    def _prompt(self, name: str, config: Mapping[str, Any], encoder: Entries) -> Entries:
        home, modules = f"{PROMPT_ENCODER}.{name}", {}
        if config["peft_type"] == "CPT" and f"{home}.embedding.weight" not in encoder:
            raise refuse(
                self.source.path,
                "CPT's prompt is frozen embeddings plus a trained change, and the rank files hold "
                "only the change; rescue that with --plain, build the model as for training, and "
                "load it with load_state_dict(..., strict=False)",
            )
        if any(re.search(r"\.(\w+_head|transform|delta_embedding)\.", key) for key in encoder):
            width = next(iter(encoder.values())).spec.shape[-1]
            try:
                modules = dict(prompt_encoder(config, width).named_modules(prefix=home))
            except Unchecked as reason:
                problem = f"its prompt is computed by peft's encoder, and {reason}"
                raise refuse(self.source.path, f"{problem}; install the run's peft") from None
        self.source.require(encoder.values())
        tensors, _ = prompt_tensors(name, modules, {key: e.load() for key, e in encoder.items()})
        return {key: Entry.computed(each) for key, each in tensors.items()}

    def _embeddings(self, frozen: Entries, config: Config) -> Entries:
        """The base's embeddings, where the adapter targets them or they may have been resized."""
        targets = config.values.get("target_modules") or ()
        if isinstance(targets, list) and {"embed_tokens", "lm_head"}.intersection(targets):
            return frozen
        base = self.base or config_of(config.values.get("base_model_name_or_path"))
        size = base and (base.get("text_config") or base).get("vocab_size")
        if not size and frozen:
            self.notes.append(
                "the embeddings are included in case they were resized; with --base, zero3 can tell"
            )
        if size and not frozen and _tokens(config.path.with_name("tokenizer.json")) > size:
            self.notes.append(
                "the tokenizer is larger than the base model's vocabulary, and frozen embeddings "
                "are not in the rank files; resize the base as in training before loading"
            )
        return {key: each for key, each in frozen.items() if each.spec.shape[:1] != (size,)}

    def _from_export(self, config: Config, held: Entries) -> Entries:
        """Take what rank files leave out, as it never changes, from the export by the config."""
        try:
            export = read_safetensors(config.path.with_name(_FILE))
        except (Damaged, Zero3Error):
            return {}
        return {
            key: Entry(spec, export, key)
            for key, spec in export.specs.items()
            if key not in held and spec.numel and saved_name(key) == key
            if spec.dtype not in FLOATS or (_is_embedding(key) and len(spec.shape) == 2)
        }


def _tokens(file: Path) -> int:
    """How many rows an embedding needs for the tokens that were added to this tokenizer."""
    try:
        return 1 + max(int(each["id"]) for each in json.loads(file.read_bytes())["added_tokens"])
    except (OSError, ValueError, LookupError, TypeError):
        return 0
