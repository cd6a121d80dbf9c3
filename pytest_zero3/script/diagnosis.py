"""Puts the `advice` for one run into words."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from packaging.requirements import Requirement

from pytest_zero3.frames import is_users
from pytest_zero3.patching.shims import STRICT_TORCH
from pytest_zero3.script import stock
from pytest_zero3.script.advice import (
    branches,
    crashes,
    known,
    one_rank,
    overridden,
    part_order,
    placeholders,
    saves,
)
from pytest_zero3.script.advice.situation import Situation
from pytest_zero3.script.data_forms import FORMS
from pytest_zero3.script.ending import BEFORE_ZERO, COULD_NOT_RUN, CPU_BUG, Failure
from pytest_zero3.script.gradients import Gradients
from pytest_zero3.script.launch import Launch
from pytest_zero3.script.limits import FOR_A_GPU
from pytest_zero3.script.plan import HAS_TWIN, WITHOUT_OWN_CODE, Plan
from pytest_zero3.script.save_log import MOST_KEPT, SaveLog
from pytest_zero3.script.saved import describe_line
from pytest_zero3.script.verdict import Evidence
from pytest_zero3.weights.findings import Finding
from pytest_zero3.weights.render import render
from pytest_zero3.world.records import JobResult

ALSO_WITHOUT_ZERO = "the script also crashes without ZeRO"
NOTHING_SAVED = "Nothing was saved."
#: Code that only hands a call on to torch.
_PASSES_ON = re.compile(
    r"/pytest_zero3/|/torch/(overrides|_utils)\.py|/deepspeed/runtime/zero/linear\.py"
)
#: With 16 bits, these flatten the parameters at stage 0 too.
_FLATTENS = re.compile(r"/deepspeed/runtime/(bf16_optimizer|fp16/\w+)\.py$")
_SIZE = re.compile(r"(?i)(?:size|shape|length|dim)\W{1,4}(\d+)")
_ABSENT = ("ModuleNotFoundError", "PackageNotFoundError")
_FOR_A_GPU = re.compile(rf"\b({'|'.join(sorted(FOR_A_GPU)).replace('-', '[-_]')})\b")
_LOADERS = {"loaded": " from_pretrained ", "restored": " load_checkpoint "}
_NO_SUCH_PART = re.compile(r"'\w+For[A-Z]\w+' object has no attribute '[a-z]")
_DATA_FILE = re.compile(r"'([^']+\.(?:jsonl?|csv|tsv|txt|parquet))'")


def _known_bug(match: known.Match, lead: str = "known bug") -> str:
    lines = [f"{lead} [{match.id}] {match.title}", f"  fix:   {match.advice}"]
    lines.append(f"  first good release: {match.first_good or 'none is known'}")
    return "\n".join([*lines, *([f"  {match.link}"] if match.link else [])])


def with_cause(failure: Failure, situation: Situation, plan: Plan) -> Failure:
    """Add to the failure's text the known bugs that it shows, its cause, or what it lacks."""
    error, frames = f"{failure.type}: {failure.message}", crashes.traceback_text(failure.stack)
    bugs = [] if failure.was_stopped else known.shown_by(error, [frames], situation)
    parts = list(map(_known_bug, bugs))
    if bugs and situation.engines and failure.type == "ImportError":  # It lacks no package.
        failure = replace(failure, excuse=None)
    is_about_zero = failure.excuse in (None, BEFORE_ZERO)
    stage = 3 if situation.stage is None else situation.stage
    traits = situation.traits | (set() if situation.gathers else {crashes.NO_GATHERING})
    found = crashes.cause_of(error, failure.stack, traits, stage)
    if branches.OUT_OF_STEP.search(error):
        found = branches.first_branch(plan, situation) or found
    of_waits = (each.cause_of(failure.waiting, situation.size) for each in (one_rank, part_order))
    guarded = is_about_zero and next(filter(None, of_waits), None)
    if guarded and not bugs:
        parts, failure = [guarded], replace(failure, is_own_mistake=True)
    elif not bugs and is_about_zero and found:
        # Before ZeRO has started there are no placeholders, but it can be refused.
        if not (failure.excuse and found.place):
            parts.append(f"cause: {found.cause}\nfix:   {found.fix}")
            if found.way_past and situation.meets(Requirement(found.way_past[0])):
                failure = replace(failure, way_past=found.way_past[1])
    elif failure.excuse == COULD_NOT_RUN and not failure.was_stopped:
        parts += _what_to_add(failure, frames, plan)
    if bugs and (good := bugs[0].first_good):
        failure = replace(failure, way_past=good.replace(" ", "=="))
    if bugs and not (failure.excuse or any(each.is_on_gpus for each in bugs)):
        failure = replace(failure, excuse=CPU_BUG)
        if failure.way_past:
            parts.append(f"To get past it, add --with {failure.way_past}.")
    text = "\n\n".join([failure.text.rstrip(), *parts])
    return replace(failure, text=text, cause="\n".join(parts), is_known_bug=bool(bugs))


def _what_to_add(failure: Failure, frames: str, plan: Plan) -> Iterator[str]:
    tiny = "" if plan.tiny else "--tiny "
    if failure.type == "NameError":
        yield "The script uses a name that it never defines. Add the code that the poster left out."
    elif failure.type in _ABSENT and (package := _FOR_A_GPU.search(failure.message)):
        yield f"{package[0]} needs a GPU. Turn off what asks for it, or on a GPU use --with."
    elif failure.type in _ABSENT:
        yield "For a package, add --with NAME. Save a module of the poster's beside the script."
    elif failure.type == "ImportError":
        yield "For another release of a package, add --with NAME==VERSION."
    elif " from_pretrained " in frames and "--model" not in failure.message:
        yield f"For a private, gated or absent model, add {tiny}--model NAME=MODEL_TYPE."
    elif re.search(r" load_(dataset|from_disk) ", frames) and not plan.tiny:
        yield "With --tiny, a data set that cannot be had gets a stand-in."
    elif failure.type == "FileNotFoundError" and (file := _DATA_FILE.search(failure.message)):
        yield (
            f"If that file is data, add {tiny}--data {file[1]}=FILE with a few sample rows, "
            f"or in place of FILE one of {', '.join(FORMS)}."
        )
    elif failure.type == "FileNotFoundError" and re.search(r"listdir|scandir", frames):
        yield "If that folder holds data, make it, with a few sample files."


def needs_control(failure: Failure) -> bool:
    """Whether an exception may have come from a twin, a stand-in or the script, and not ZeRO."""
    files = [frame[0] for frame in failure.stack if not _PASSES_ON.search(frame[0])]
    is_zeros = not files or re.search("/deepspeed/|/torch/distributed/", files[-1])
    # Stage 0 is DeepSpeed too, so it cannot clear a library's code for DeepSpeed, or its resume.
    is_of_resume = any(
        frame[0] == stock.__file__ and frame[2] == stock.check_resume.__name__
        for frame in failure.stack
    )
    is_deepspeeds = is_zeros or is_of_resume or _is_in_glue(failure)
    return not (failure.excuse or failure.is_explained or is_deepspeeds)


def _is_in_glue(failure: Failure) -> bool:
    stack = [frame for frame in failure.stack if not frame[2].startswith("__getattr")]
    return any(
        not is_users(file)
        and not _PASSES_ON.search(file)
        and "deepspeed" in f"{name} {line} {os.path.basename(file)}".lower()
        for file, _, name, line in stack[-2:]
    )


def is_in_set_up(failure: Failure) -> bool:
    """Whether DeepSpeed, or a library's code for it, raised before ZeRO could start."""
    is_own = any("-packages/deepspeed/" in frame[0] for frame in failure.stack)
    return failure.excuse == BEFORE_ZERO and (is_own or _is_in_glue(failure))


def needs_own_code(failure: Failure, traits: Collection[str]) -> bool:
    """Whether a crash at every stage may be for want of the code that comes with a real model."""
    lacks_a_part = HAS_TWIN in traits and _NO_SUCH_PART.match(failure.message)
    return failure.excuse == ALSO_WITHOUT_ZERO and bool(lacks_a_part or WITHOUT_OWN_CODE in traits)


def _size_for_zero(message: str, control: str) -> str | None:
    """A check of a size may refuse both a placeholder and a twin."""
    ours, theirs = (_SIZE.findall(each) for each in (message, control))
    return next((b for a, b in zip(ours, theirs, strict=False) if a == "0" != b), None)


def after_control(failure: Failure, control: Failure | None) -> Failure:
    """``control`` is how the same run ended at stage 0."""

    def signature(each: Failure) -> object:
        lines = [frame[:2] for frame in each.stack if is_users(frame[0])]
        # A message may show a set, whose order differs between processes.
        return each.type, lines, sorted(re.findall(r"[^\W\d]+", each.message))

    if not control:
        return replace(failure, text=f"{failure.text}\n\nAt stage 0 this does not happen.")
    if signature(control) != signature(failure):
        other = f"{control.type}: {control.message}".partition("\n")[0]
        text = f"At stage 0 it fails in another way, so ZeRO may not be to blame: {other}"
        return replace(failure, text=f"{failure.text}\n\n{text}")
    if size := _size_for_zero(failure.message, control.message):
        cause = f"cause: {crashes.READ_EMPTY.cause}\nfix:   {crashes.READ_EMPTY.fix}"
        text = f"At stage 0 that line fails too, but has {size} where this has 0."
        return replace(failure, text=f"{failure.text}\n\n{text}\n\n{cause}", cause=cause)
    if any(_FLATTENS.search(frame[0]) and frame[2] == "step" for frame in control.stack):
        text = "It happens at stage 0 too, where DeepSpeed also flattens 16-bit parameters."
        return replace(failure, text=f"{failure.text}\n\n{text}")
    text = (
        f"{failure.text}\n\nThe same happens at stage 0. The cause is in the script or its "
        "libraries, or the script needs the real model's sizes or the real data; "
        "see --model and --data."
    )
    return replace(failure, text=text, excuse=ALSO_WITHOUT_ZERO)


def why_no_zero(plan: Plan, launch: Launch) -> str:
    if plan.config is None and plan.stage is None and not launch.has_deepspeed:
        return "DeepSpeed never ran; give --config or --zero-stage"
    return "DeepSpeed never ran: the script built no engine, and no model under zero.Init"


def looks_empty(job: JobResult, situation: Situation, *, has_trouble: bool) -> list[str]:
    """With trouble to report, only what the script's own lines have looked at is explained."""
    events = job.events()
    if situation.stage != 3 or not any(each["kind"] == "started" for each in events):
        return []
    looks = [each for each in events if each["kind"] == "looked"]
    output = "".join(record.text("stdout") for record in job.ranks)
    return [
        "\n".join(filter(None, [describe_line(line), text]))
        for line, text in placeholders.explain(looks, output, situation)
        if line or not has_trouble
    ]


def bugs_in_weights(evidence: Evidence, situation: Situation) -> list[known.Match]:
    """The known bugs that show in what was loaded and saved."""
    cases = [(each.findings, [_LOADERS.get(each.action, "")]) for each in evidence.loaded]
    cases += [(each.findings, [str(each.path), *each._savers]) for each in evidence.saved]
    bugs = [
        match
        for findings, context in cases
        if findings
        for match in known.shown_by(f"WeightsError: {render(findings)}", context, situation)
    ]
    return list(dict.fromkeys(bugs))


def as_on_gpus(gradients: Gradients, situation: Situation) -> Gradients:
    """A known bug that only a CPU has is no fault of the script's real run."""

    def excused(found: Finding) -> Finding:
        bugs = known.behind([found], situation)
        if not bugs or any(each.is_on_gpus for each in bugs):
            return found
        return replace(found, severity="warning", cause="a known bug that only a CPU has")

    return replace(gradients, findings=tuple(map(excused, gradients.findings)))


def advice(
    evidence: Evidence, bugs: Sequence[known.Match], situation: Situation, log: SaveLog, plan: Plan
) -> list[str]:
    """Paragraphs on those bugs, on the ones that no file can show, and on what was not saved."""
    parts = list(map(_known_bug, bugs))
    fixes = (each.fix for saved in evidence.saved for each in saved.findings)
    if not bugs and any(fix.startswith(saves.NOT_THE_SCRIPT) for fix in fixes):
        parts.append("No known bug fits. Try other versions with --with, or run zero3 bisect.")
    parts += map(_known_bug, seen := known.behind(evidence.gradients.findings, situation))
    lead = "warning: saved files cannot show it, but this config has the known bug"
    parts += [_known_bug(each, lead) for each in known.exposed_to(situation) if each not in seen]
    lead = (
        f"warning: a shim avoided it here, but with torch{STRICT_TORCH} this run has the known bug"
    )
    parts += [_known_bug(match, lead) for match in known.avoided(situation)]
    parts += overridden.schedule(situation) + overridden.optimizer(situation)
    if lost := sum(kept.copies is None for kept in log.kept):
        parts.append(
            f"{lost} sets of weights were replaced or removed unjudged, as keeping them would have "
            f"taken over {MOST_KEPT >> 30} GB."
        )
    exports = {each.path.parent for each in evidence.saved if each.path.suffix}
    if any("save_model" in s._savers and s.path.parent not in exports for s in evidence.saved):
        parts.append(
            "Trainer wrote rank files in place of a model that from_pretrained can load. "
            f"To get one, {situation.set_flag}."
        )
    is_told = evidence.failure or evidence.doubt or evidence.checks_itself or evidence.looks_empty
    if not (evidence.saved or is_told):
        parts.append(_nothing_saved(evidence, plan))
    return parts


def _nothing_saved(evidence: Evidence, plan: Plan) -> str:
    is_cut_short = evidence.trained and plan.steps
    steps = " If the script saves after many steps, raise --steps." if is_cut_short else ""
    return f"{NOTHING_SAVED}{steps} If it checks its own results, add --checks-itself."
