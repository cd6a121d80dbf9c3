"""What can be wrong with saved weights. The codes are public and never change meaning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Severity = Literal["error", "warning"]

GATHER_FLAG = "stage3_gather_16bit_weights_on_model_save"
#: Several checks give these messages, and findings are merged where their messages are equal.
CONFIG_NEEDS = "keys that config.json needs are missing"
ADAPTER_NEEDS = "keys that adapter_config.json needs are missing"


@dataclass(frozen=True)
class Finding:
    """One thing wrong with one set of weights.

    ``code``, ``severity``, ``path`` and ``keys`` are for programs. The other fields are prose, and
    where several keys are affected, ``expected`` and ``found`` describe the first.
    """

    code: str
    severity: Severity
    message: str
    cause: str
    fix: str
    path: str | None = None
    keys: tuple[str, ...] = ()
    expected: str | None = None
    found: str | None = None
    #: The ``zero3 rescue`` command that gets these weights back, where there is one.
    rescue: str | None = None


class FindingKind(NamedTuple):
    message: str
    cause: str
    fix: str
    severity: Severity = "error"


# In the order of reporting: a cause comes before what follows from it.
KINDS = {
    "nothing-saved": FindingKind(
        "no weights were saved here",
        "the saver wrote nothing, wrote elsewhere, or had not finished",
        f"put a barrier after the save; under ZeRO-3 set {GATHER_FLAG} to true",
    ),
    "missing-file": FindingKind(
        "a file of the checkpoint is missing",
        "a save or copy was cut short, or some ranks wrote to another node's disk",
        "copy the files from every node, or save again",
    ),
    "lfs-pointer": FindingKind(
        "a Git LFS pointer stands in place of the file",
        "the repository was cloned without Git LFS",
        "run `git lfs install && git lfs pull` in it",
    ),
    "damaged-file": FindingKind(
        "the file is cut short or corrupt",
        "a save or copy was interrupted, the disk was full, or several ranks wrote one file",
        "copy or save it again, with one writer per file",
    ),
    "index-mismatch": FindingKind(
        "the index disagrees with its shards",
        "the folder mixes files from different saves",
        "save again into an empty folder",
    ),
    "no-tensors": FindingKind(
        "it holds no tensors",
        f"under ZeRO-3 the saver was handed an empty state dict, as when {GATHER_FLAG} is unset",
        "set that flag to true in the DeepSpeed config and save on every rank",
    ),
    "key-prefix": FindingKind(
        "the keys differ from the model's by a prefix",
        "state_dict() was called on a wrapper (an engine, DDP) or on a part of the model",
        "save the model itself (engine.module), or rename the keys",
    ),
    "wrapper-name-in-keys": FindingKind(
        "a wrapper's name is in the keys",
        "the saver walked a model wrapped by torch.compile, activation checkpointing or FSDP",
        "unwrap the model before saving, or remove that name from the keys",
    ),
    "adapter-name-in-keys": FindingKind(
        "an adapter's name is in the keys, so loading skips them",
        "a raw state dict was saved, or this adapter was frozen and another was written for it",
        "call peft's save_pretrained on rank 0, inside deepspeed.zero.GatheredParameters for "
        "every adapter's parameters, frozen ones too",
    ),
    "empty-tensors": FindingKind(
        "placeholders were saved in place of weights",
        "ZeRO-3 leaves a [0] tensor where a parameter is partitioned, and it was not gathered",
        f"set {GATHER_FLAG} to true; then on every rank call engine.save_16bit_model(folder), "
        "or accelerator.get_state_dict(model), whose result rank 0 saves",
    ),
    "partial-tensors": FindingKind(
        "tensors are flat, or only a shard of the whole",
        "one rank's partition was saved without gathering it and restoring its shape",
        "save the parameters, not their ds_tensor, inside deepspeed.zero.GatheredParameters, "
        "which every rank must enter",
    ),
    "missing-keys": FindingKind(
        "keys are missing",
        "the saver skipped them: frozen parameters, buffers and tied names are the usual ones",
        "save every key of state_dict(), not named_parameters() or the trainable ones alone",
    ),
    "unexpected-keys": FindingKind(
        "there are keys that the reference lacks",
        "the weights are another model's or adapter's, or the saver renamed them",
        "compare with the model that was saved, and save into an empty folder",
    ),
    "wrong-shape": FindingKind(
        "shapes differ from the reference",
        "the model was resized or configured differently, or the saver reshaped the tensors",
        "compare with the model as it was at the save; give gathered tensors their ds_shape",
    ),
    "config-mismatch": FindingKind(
        "shapes contradict the config beside them",
        "the config is from another save, or the model was resized without updating it",
        "save the config and the weights together, from the same model",
    ),
    "wrong-dtype": FindingKind(
        "dtypes differ by more than a float cast",
        "the saver cast every tensor, integer and bool ones included, or quantized them",
        "cast floating-point tensors only",
    ),
    "swapped-values": FindingKind(
        "tensors hold the values of other keys",
        "names and tensors were paired in different orders, or one buffer was reused",
        "look tensors up by name, and clone each while it is gathered",
    ),
    "wrong-rank-slice": FindingKind(
        "values are wrong in one rank's slice only",
        "the gather had not finished, or that rank's partition is from another step",
        "gather on every rank and wait for it; do not mix rank files from different saves",
    ),
    "stale-values": FindingKind(
        "values look stale: like the reference's, but from another step",
        "the saver wrote a copy made earlier, or training went on between save and reference",
        "gather afresh for each save, and take the reference at the same step",
    ),
    "wrong-values": FindingKind(
        "values differ from the reference",
        "the saver wrote memory that it had not filled, or another model's weights",
        "clone each tensor while it is gathered; for a lossy save, give a tolerance",
    ),
    "non-finite": FindingKind(
        "tensors hold NaN or infinity",
        "training diverged, a cast to float16 overflowed, or unwritten memory was saved",
        "go back to an earlier checkpoint; prefer bfloat16 to float16",
    ),
    "zero-filled": FindingKind(
        "stretches of the weights are all zero",
        "a rank's share was never gathered, or the file was made at full size and not filled",
        "copy or save it again; for weights that are zero on purpose, compare with --reference",
    ),
    "wrong-learning-rate": FindingKind(
        "a parameter group trains with another group's learning rate",
        "DeepSpeed removed an empty group after the scheduler had recorded a rate for each",
        "leave empty parameter groups out when you create the optimizer",
    ),
    "wrong-setting": FindingKind(
        "a default took the place of one of the model's settings",
        "getattr asked the engine's config, which is DeepSpeed's own dictionary",
        "read it from engine.module.config; where a library does this, upgrade it",
    ),
    "wrong-gradients": FindingKind(
        "the optimizer got other gradients than backward computed",
        "ZeRO lost or mixed up gradients while it accumulated, reduced or clipped them",
        "use a release of deepspeed or a config without this fault, and train again",
    ),
    "cannot-resume": FindingKind(
        "the weights are whole, but training cannot resume from them",
        "the optimizer's files were removed or not copied",
        "to resume, copy every *_optim_states.pt of this tag beside it",
        "warning",
    ),
    "copies-disagree": FindingKind(
        "the model's file and the optimizer's files disagree",
        "they are from different saves, the optimizer was reset, or weights were set by hand",
        "if files were copied by hand, copy one whole tag again",
        "warning",
    ),
    "inert-adapter": FindingKind(
        "the adapter changes nothing",
        "it is untrained, or its initial weights were saved in place of the trained ones",
        "if it was trained, check that the optimizer held its parameters, and save again",
        "warning",
    ),
    "bloated-file": FindingKind(
        "the file is far larger than its tensors",
        "they are views of a flat ZeRO buffer, and torch.save wrote all of it",
        "clone the tensors before saving, or save with safetensors",
        "warning",
    ),
}


def finding(
    code: str,
    message: str | None = None,
    *,
    path: object = None,
    keys: Iterable[str] = (),
    expected: str | None = None,
    found: str | None = None,
    cause: str | None = None,
    fix: str | None = None,
) -> Finding:
    """Make a finding of this kind. Its message, cause and fix are the kind's unless given."""
    kind = KINDS[code]
    return Finding(
        code=code,
        severity=kind.severity,
        message=message or kind.message,
        cause=cause or kind.cause,
        fix=fix or kind.fix,
        path=None if path is None else str(path),
        keys=tuple(keys),
        expected=expected,
        found=found,
    )


class Tally:
    """Gathers keys with the same fault into one finding, which describes the first of them."""

    def __init__(self) -> None:
        self._faults: dict[tuple[str, str | None], tuple[list[str], dict[str, str | None]]] = {}

    def add(self, code: str, key: str, message: str | None = None, **details: str | None) -> None:
        self._faults.setdefault((code, message), ([], details))[0].append(key)

    def findings(self) -> list[Finding]:
        return [
            finding(code, message, keys=keys, **details)
            for (code, message), (keys, details) in self._faults.items()
        ]


def has_error(findings: Iterable[Finding]) -> bool:
    return any(each.severity == "error" for each in findings)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    order = list(KINDS)
    return sorted(findings, key=lambda each: order.index(each.code))
