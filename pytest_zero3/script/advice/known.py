"""Which recorded upstream bugs a run shows, or is exposed to.

A record's ``failure`` was written for one scenario, where little else can go wrong. In someone
else's script the same words may have another cause, so most records need a further sign.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from pytest_zero3 import known_bugs
from pytest_zero3.patching.shims import EMPTY_GROUP
from pytest_zero3.script import gradients, muon
from pytest_zero3.script.advice.situation import Situation
from pytest_zero3.weights.findings import Finding

#: An argument of ``from_pretrained``, and the trait of a script that passes it.
ANY_SIZE = "ignore_mismatched_sizes"
#: The traits of a model with frozen parameters, and with others that its optimizer lacks.
FROZEN, UNOPTIMIZED = "has_frozen", "has_unoptimized"
#: The trait of a run in which an engine has loaded a checkpoint.
RESUMED = "has_resumed"
#: The trait of a run in which a leaf module trained with no positional input that has a gradient.
LEAF_WITHOUT_INPUT = "leaf_without_input"
#: The cause of a restore that took another tag's weights.
OF_LATEST = "they are those of the tag that the file latest names"
#: The message for a model that was loaded, and is empty.
UNBUILT = "the model has no parameters"
_TRAINER_SAVE = r"\bsave_model\b"
_CONVERTED = "zero_to_fp32"
_LOADING = " from_pretrained  & !bare_init"
_NEVER = "(?!)"
_NVME = 'offload_optimizer": {[^}]*"nvme"'
_FETCH = r'all_reduce_for_fetch_params": true'


#: What must also be found in the traceback, the savers' names, the model's traits or the config.
#: Patterns are joined by `` & ``, and one that starts with ``!`` must be absent.
#: A record that is not here is told by an exception alone, and never by a finding.
SIGNS = {
    "wrapper-name-in-keys": "CheckpointWrapper",
    "repeated-layer-loses-a-name": "save_16bit_model",
    "repeated-layer-not-exported": _CONVERTED,
    "subset-file-is-bloated": "",
    "empty-parameter-breaks-gather": r"partition_parameters\.py wait ",
    "padded-gradient-cannot-be-set": " (set|update)_fp32_grad_for_param(_vectorized)? ",
    "padded-weight-cannot-be-set": " set_full_hp_param ",
    "round-robin-misplaces-gradients": 'round_robin_gradients": true & _full_hp_grad ',
    "leaf-needs-a-positional-input": LEAF_WITHOUT_INPUT,
    "muon-keeps-an-overflow": '(?i)"muon"',
    "init-skips-a-mixin": "",
    "save-has-one-slice": "save_16bit_model",
    "save-has-one-ranks-experts": "save_16bit_model",
    "autotp-needs-a-gpu": "broadcast_and_check",
    "trainer-enters-no-sync": r"transformers/trainer\.py",
    "trainer-steps-inside-no-sync": r"transformers/trainer\.py",
    "export-holds-garbage": _CONVERTED,
    "tied-export-crashes": _CONVERTED,
    "export-casts-integer-buffers": _CONVERTED,
    "rank-files-lack-frozen-weights": r"\bsave_checkpoint\b & global_step|\.ckpt",
    "rank-files-lack-unoptimized-weights": rf"\bsave_checkpoint\b & {UNOPTIMIZED}",
    "export-lacks-unoptimized-weights": f"{_CONVERTED} & {UNOPTIMIZED}",
    "export-lacks-frozen-weights": f"{_CONVERTED} & {FROZEN}",
    "module-only-restores-nothing": " load_checkpoint ",
    "weights-come-from-the-latest-tag": " load_checkpoint ",
    "generation-breaks-the-trace": "LoraConfig",
    "python-writer-cannot-resume": '"writer"',
    "all-reduce-fetch-crashes": _FETCH,
    "all-reduce-fetch-corrupts": _FETCH,
    "hpz-uses-stale-weights": _NEVER,  # See SILENT.
    "resume-breaks-the-trace": RESUMED,
    "nvme-resume-crashes": f"{_NVME} & reset_swap_buffers",
    "nvme-resume-forgets-the-optimizer": _NVME,
    "nvme-export-fails": f"{_NVME} & {_CONVERTED}",
    "nvme-swaps-a-step-count": "pinned_buffers is not None",
    "one-rank-saves-a-swap-buffer": 'offload_param": {[^}]*"nvme"',
    "mixed-dtypes-break-gather": "LoraConfig",
    "checkpointing-needs-a-gpu": "activation_checkpointing",
    "universal-conversion-of-sub-groups": "to_universal",
    "round-robin-scrambles-universal": 'round_robin_gradients": true & universal',
    "universal-load-by-local-rank": " load_hp_checkpoint_state ",
    "universal-load-on-more-ranks": "load_universal",
    "reused-layer-cannot-be-recomputed": r"utils/checkpoint\.py backward|assert len\(set\(p\.ds_id",
    "second-backward-crashes": r"stage_1_and_2\.py",
    "save-model-crashes-off-rank-0": r"accelerator\.py save_model",
    "adapter-file-of-40-bytes": f"{_TRAINER_SAVE} & adapter_model & no_gather",
    "flat-buffer-taken-for-ties": rf"save_pretrained & /model\.safetensors & !{_TRAINER_SAVE}",
    "adapter-cannot-resume": " deepspeed_load_checkpoint ",
    "frozen-adapter-lost": f"{_TRAINER_SAVE} & several_adapters & !/ref/",
    "dpo-reference-adapter-lost": f"{_TRAINER_SAVE} & /ref/",
    "frozen-embeddings-left-out": f"{_TRAINER_SAVE} & adapter_model",
    "prompt-tuning-save-hangs": "num_virtual_tokens",
    "buffers-not-loaded": _LOADING,
    "from-config-skips-init": " _?from_config ",
    "missing-weights-not-initialised": _LOADING,
    "new-head-takes-wrong-shape": _LOADING,
    "mismatched-sizes-not-ignored": ANY_SIZE,
    "any-size-loads-nothing": f"{_LOADING} & {ANY_SIZE}",
    "experts-not-loaded": _LOADING,
    "empty-group-breaks-the-scheduler": r"lr_scheduler\.py & transformers/trainer\.py",
    "schedule-needs-the-optimizers-defaults": r"trainer\.py create_scheduler",
    "accelerator-after-arguments": r"accelerator\.py __init__",
    "trainer-builds-no-engine": r"trainer\.py",
    "modules-to-save-empty": f"modules_to_save|trainable_token & {_TRAINER_SAVE} & !no_gather",
    "modules-to-save-copies-a-placeholder": "modules_to_save|ModulesToSave",
    "resizing-unnoticed-for-a-local-model": "adapter_model",
    "pissa-reads-a-placeholder": "pissa",
    "target-parameters-read-a-placeholder": "get_param|target_parameters|_get_in_out",
    "target-parameters-crash-in-backward": "target_parameters & backward",
    "reward-model-has-no-engine": r"grpo_trainer\.py [^\n]*reward_func\(",
    "dpo-after-sft-size-mismatch": r"dpo_trainer\.py __init__",
    "adapter-test-reads-a-placeholder": "is_adapter_zero_initialized",
    "fused-head-needs-triton": "/trl/",
    "fabric-load-imports-a-removed-name": "load_checkpoint",
    "converter-cannot-unpickle": "convert_zero_checkpoint",
    "loading-initialises-placeholders": f"{_LOADING} & _init_weights",
    "weight-norm-reads-a-placeholder": "weight_norm",
    "hubert-gathers-twice": "modeling_hubert",
    "renamed-keys-not-loaded": _LOADING,
    "saved-under-unloadable-names": "save_pretrained",
    "late-parameter-loads-on-one-rank": _LOADING,
    "experts-gathered-out-of-step": "Dbrx",
    "adapter-reads-a-placeholder": "peft/tuners/(deft|frod|loha|osf|supertuning|tinylora)",
    "delora-trains-nothing": "Delora",
    "ln-tuning-copies-a-placeholder": "LNTuning|ln_tuning",
    "trainable-tokens-need-cuda": "trainable_tokens",
    "multitask-prompt-saved-empty": "MultitaskPrompt",
    "gather-race-on-gloo": _NEVER,  # A shim keeps it from happening.
}
#: How a bug shows in a script, where the record's pattern names its own scenario's tensors.
SYMPTOMS = {
    "repeated-layer-loses-a-name": "second name is missing",
    "repeated-layer-not-exported": "second name is missing",
    "export-lacks-unoptimized-weights": "missing-keys",
    "export-lacks-frozen-weights": "missing-keys",
    "frozen-embeddings-left-out": r"missing-keys.*(embed|wte)",
    "resizing-unnoticed-for-a-local-model": r"missing-keys.*(embed|wte)",
    "module-only-restores-nothing": "not restored.*load_module_only",
    "weights-come-from-the-latest-tag": f"{OF_LATEST}|^ValueError: Unable to find 'latest' file",
    "buffers-not-loaded": r"not loaded.*(running_(mean|var)|scal(e|ar)|(logits|correction)_bias)",
    "missing-weights-not-initialised": r"not initialised|^IndexError: index 0 is out of bounds",
    "new-head-takes-wrong-shape": r"wrong-shape.*(score|classifier)",
    "init-skips-a-mixin": UNBUILT,
    "save-has-one-slice": "under tensor parallelism",
    "save-has-one-ranks-experts": "under expert parallelism",
    "muon-keeps-an-overflow": "loss scale already at minimum",
    "mismatched-sizes-not-ignored": "size mismatch for",
    "any-size-loads-nothing": r"not loaded|^IndexError: index 0 is out of bounds",
    "experts-not-loaded": r"not loaded.*(experts|mlp\.gate\.weight)",
}


def _accumulates(config: dict[str, Any]) -> bool:
    return bool(config.get("gradient_accumulation_steps", 1) > 1)


def _offloads(config: dict[str, Any]) -> bool:
    zero = config["zero_optimization"]
    return bool(zero.get("cpu_offload")) or (
        (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    )


def _sums_in_fp32(config: dict[str, Any]) -> bool:
    is_fp32 = config.get("data_types", {}).get("grad_accum_dtype") == "fp32"
    return bool(is_fp32 and config.get("bf16", {}).get("enabled"))


#: The bugs that train wrongly and save whole files, each with the configs that are exposed to it.
SILENT: dict[str, Callable[[dict[str, Any], str], bool]] = {
    "stage-2-keeps-the-last-micro-batch": lambda c, _: _accumulates(c) and not _offloads(c),
    "offload-drops-middle-micro-batches": lambda c, _: (
        _offloads(c) and c.get("gradient_accumulation_steps", 1) > 2
    ),
    "hpz-uses-stale-weights": lambda c, _: (
        c["zero_optimization"].get("zero_hpz_partition_size", 1) > 1
    ),
    "only-fp16-is-clipped": lambda c, _: (
        bool(c.get("gradient_clipping")) and not c.get("fp16", {}).get("enabled")
    ),
    **dict.fromkeys(
        (
            "prescaled-loss-divided-again",
            "counted-loss-divided-again",
            "mean-loss-divided-twice",
            "mean-loss-not-divided",
        ),
        lambda c, by: _accumulates(c) and by == "transformers",
    ),
    "fp32-sums-not-averaged": lambda c, _: _sums_in_fp32(c),
    "fp32-sums-train-nothing": lambda c, _: _sums_in_fp32(c),
    "fp32-sums-skip-a-reduction": lambda c, _: _sums_in_fp32(c),
    "offloaded-fp32-sums-not-averaged": lambda c, _: _sums_in_fp32(c) and _offloads(c),
}


def _is_loops_own(config: dict[str, Any]) -> bool:
    """Whether any accumulation is the loop's own, of which the config says nothing."""
    return not _accumulates(config)


#: The bugs that show as wrong gradients, each with its message and the configs that have it.
MISTAKES: dict[str, tuple[str, Callable[[dict[str, Any]], bool]]] = {
    "stage-2-keeps-the-last-micro-batch": (
        gradients.ONLY_LAST,
        lambda c: _accumulates(c) and not _offloads(c),
    ),
    "offload-drops-middle-micro-batches": (gradients.MIDDLE_LOST, _offloads),
    "offload-ignores-own-boundaries": (
        gradients.ONLY_LAST,
        lambda c: _is_loops_own(c) and _offloads(c),
    ),
    "second-backward-replaces-the-first": (
        gradients.ONLY_LAST,
        lambda c: _is_loops_own(c) and not _offloads(c),
    ),
    "offload-carries-gradients-over": (
        gradients.FIRST_LOST,
        lambda c: _is_loops_own(c) and _offloads(c),
    ),
    "only-fp16-is-clipped": (gradients.NOT_CLIPPED, lambda _: True),
    "reused-layer-loses-a-gradient": (gradients.OVERWRITTEN, lambda _: True),
    "stage-3-applies-an-old-gradient": (gradients.OLD_GRADIENT, lambda _: True),
    "offload-applies-an-old-gradient": (f"^{gradients.OLD_GRADIENT}", _offloads),
    "offload-drops-an-early-gradient": (gradients.EARLY_LOST, _offloads),
    "set-gradients-keep-their-norm": (gradients.SET_MISCLIPPED, _offloads),
    "set-gradients-keep-their-norm-at-stage-3": (gradients.SET_MISCLIPPED, _offloads),
    "muon-gets-a-partly-reduced-gradient": (
        muon.NOT_FROM_MEAN,
        lambda c: c["zero_optimization"].get("reduce_scatter", True),
    ),
    "muon-skipped-with-offload": (muon.NOT_MADE, _offloads),
    "muon-divided-by-the-loss-scale": (muon.WRONG_SCALE, lambda c: "fp16" in c),
    "muon-runs-on-each-micro-batch": (muon.PER_MICRO_BATCH, lambda _: True),
    "muon-off-under-zero-init": (muon.NOT_MADE, lambda _: True),
    "muon-forgets-its-momentum": (muon.FORGOTTEN, lambda _: True),
    "head-norms-get-part-of-their-gradient": (gradients.COPIES_DIFFER, lambda _: True),
    "head-norms-need-a-newer-plan": (gradients.COPIES_DIFFER, lambda _: True),
    "experts-not-averaged": (gradients.EXPERTS_SCALE, lambda _: True),
    "fp32-sums-not-averaged": (gradients.NOT_AVERAGED, _sums_in_fp32),
    "fp32-sums-skip-a-reduction": (gradients.NOT_AVERAGED, _sums_in_fp32),
    "offloaded-fp32-sums-not-averaged": (
        gradients.NOT_AVERAGED,
        lambda c: _sums_in_fp32(c) and _offloads(c),
    ),
    "scattered-gradients-not-averaged": (
        gradients.NOT_AVERAGED,
        lambda c: c["zero_optimization"].get("contiguous_gradients") is False,
    ),
}


@dataclass(frozen=True)
class Match:
    id: str
    title: str
    advice: str
    #: The next release without it, as ``peft 0.15.1``, if one is known.
    first_good: str | None
    link: str | None
    is_on_gpus: bool


def _present(situation: Situation) -> list[known_bugs.KnownBug]:
    return [
        bug
        for bug in map(known_bugs.recorded, known_bugs.records())
        if situation.stage in (*bug.stages, None)
        and situation.device in bug.devices
        and bug.min_world_size <= situation.size <= (bug.max_world_size or situation.size)
        and all(situation.meets(Requirement(each)) for each in bug.affected)
    ]


def _first_good(bug: known_bugs.KnownBug, situation: Situation) -> str | None:
    requirement = Requirement(bug.affected[0])
    name, installed = requirement.name, Version(situation.versions[requirement.name])
    listed = re.match(rf"{name} ((?:[\d.]+(?:, )?)+)", known_bugs.records()[bug.id].get("good", ""))
    later = [v for v in (listed[1].split(", ") if listed else ()) if v and Version(v) > installed]
    bounds = [each.version for each in requirement.specifier if each.operator == "<"]
    return f"{name} {min([*later, *bounds], key=Version)}" if later or bounds else None


def _match(bug: known_bugs.KnownBug, situation: Situation) -> Match:
    first_good = _first_good(bug, situation)
    return Match(bug.id, bug.title, bug.advice, first_good, bug.link, "cuda" in bug.devices)


def _holds(sign: str, text: str) -> bool:
    patterns = sign.split(" & ")
    return all(bool(re.search(p.removeprefix("!"), text)) != p.startswith("!") for p in patterns)


def shown_by(symptom: str, context: Iterable[str], situation: Situation) -> list[Match]:
    """``symptom`` is ``Type: message``, where the type of findings is ``WeightsError``."""
    gather = "" if situation.gathers else "no_gather"
    text = "\n".join([*context, *situation.traits, json.dumps(situation.config), gather])
    usual = _NEVER if symptom.startswith("WeightsError") else ""
    return [
        _match(bug, situation)
        for bug in _present(situation)
        if re.search(SYMPTOMS.get(bug.id, bug.failure), symptom, re.DOTALL)
        and _holds(SIGNS.get(bug.id, usual), text)
    ]


def behind(findings: Iterable[Finding], situation: Situation) -> list[Match]:
    """The bugs that give these wrong gradients."""
    messages = [each.message for each in findings]
    return [
        _match(bug, situation)
        for bug in (_present(situation) if messages else ())
        if bug.id in MISTAKES
        and any(re.search(MISTAKES[bug.id][0], each) for each in messages)
        and MISTAKES[bug.id][1](situation.config)
    ]


def exposed_to(situation: Situation) -> list[Match]:
    """The bugs that no check of files can see, and that this config has on these versions."""
    return [
        _match(bug, situation)
        for bug in (_present(situation) if situation.stage else ())
        if bug.id in SILENT
        and situation.config
        and SILENT[bug.id](situation.config, situation.framework)
    ]


def avoided(situation: Situation) -> list[Match]:
    """The bugs that a shim kept from this run, and that the reporter's torch may have had."""
    is_hit = EMPTY_GROUP in situation.traits and "scheduler" not in situation.config
    bugs = (bug for bug in _present(situation) if bug.id == "empty-group-breaks-the-scheduler")
    return [_match(bug, situation) for bug in bugs if is_hit]
