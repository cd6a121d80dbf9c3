"""The result of ``zero3 run`` for the terminal, and as Markdown to paste upstream."""

from __future__ import annotations

import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_zero3 import __version__
from pytest_zero3.repro.saved import SavedWeights
from pytest_zero3.repro.world import Run
from pytest_zero3.stacks.secrets import Scrubber
from pytest_zero3.stacks.text import markdown_block, markdown_table, markdown_text, plain
from pytest_zero3.weights.findings import has_error
from pytest_zero3.weights.render import render


@dataclass(frozen=True)
class Story:
    #: The command that gives the same run.
    words: Sequence[str]
    versions: Mapping[str, str]
    #: What was read from the version text, and what became of it.
    notes: Sequence[str]
    runs: Sequence[Run]


def _short(path: object) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def _state(saved: SavedWeights) -> str:
    return "BROKEN" if has_error(saved.findings) else "unread" if saved.problem else "whole"


def _details(run: Run) -> str:
    lines = [run.launch.failure.rstrip()] if run.launch.failure else []
    if run.could_not_run and "--model" not in lines[0] and "from_pretrained" in lines[0]:
        lines.append("For a private, gated or absent model, add --tiny --model NAME=MODEL_TYPE.")
    for saved in run.launch.saved:
        count = "" if saved.tensors is None else f" ({saved.tensors} tensors)"
        lines.append(f"{_state(saved):<7}{_short(saved.path)}{count}")
        lines += [f"       written by {saved.line}"] if saved.line else []
        lines += [f"       {saved.problem}"] if saved.problem else []
    findings = [each for saved in run.launch.saved for each in saved.findings]
    if findings:
        lines += ["", render([replace(f, path=f.path and _short(f.path)) for f in findings])]
    if not lines:
        lines.append("Nothing was saved. If the script saves after many steps, raise --steps.")
    return "\n".join(lines)


def _adaptations(runs: Sequence[Run]) -> list[str]:
    lines = []
    for text in dict.fromkeys(text for run in runs for text in run.launch.adaptations):
        where = [run.title for run in runs if text in run.launch.adaptations]
        lines.append(text if len(where) == len(runs) else f"{text} ({'; '.join(where)})")
    if shims := dict.fromkeys(name for run in runs for name in run.shims):
        lines.append(f"CPU shims: {', '.join(shims)}")
    moves = (move for run in runs for move in run.moved.items())
    return lines + [
        f"{_short(old)} was renamed to {_short(new)} after its run" for old, new in moves
    ]


def _versions(story: Story) -> str:
    devices = " and ".join(dict.fromkeys(run.device for run in story.runs))
    listed = ", ".join(f"{name} {version}" for name, version in story.versions.items())
    return f"{listed}; on {devices}"


def to_text(story: Story) -> str:
    parts = [f"versions: {_versions(story)}"]
    if adaptations := _adaptations(story.runs):
        parts.append("\n  ".join(["adapted:", *adaptations]))
    parts += [f"{run.title}:\n{textwrap.indent(_details(run), '  ')}" for run in story.runs]
    width = max(len(run.title) for run in story.runs)
    rows = (f"{run.title:<{width}}  {': '.join(run.verdict())}" for run in story.runs)
    return plain("\n\n".join([*parts, "\n".join(rows)])) + "\n"


def to_markdown(story: Story, sources: Sequence[str]) -> str:
    """``sources`` are the texts of the script and its configs, in which to look for secrets."""
    configs = [json.dumps(config, indent=2) for run in story.runs for _, config in run.engines]
    outputs = [run.launch.stdout + run.launch.stderr for run in story.runs]
    scrub = Scrubber(story.words, [*sources, *configs, *outputs])

    def line(text: str) -> str:
        return markdown_text(scrub(text))

    rows = [[run.title, line(": ".join(run.verdict()))] for run in story.runs]
    parts = ["## Reproduction", markdown_block(scrub.command(story.words), "sh")]
    parts.append(markdown_table(["World", "Result"], rows))
    for run in story.runs:
        parts += [f"### {run.title.capitalize()}", markdown_block(scrub(_details(run)))]
        for _, config in run.engines[:1]:
            block = markdown_block(scrub(json.dumps(config, indent=2)), "json")
            parts.append(f"<details><summary>DeepSpeed's config</summary>\n\n{block}\n\n</details>")
    sections = {
        "Versions": [_versions(story), *story.notes, f"run by pytest-zero3 {__version__}"],
        "Adaptations": _adaptations(story.runs) or ["none"],
    }
    for heading, texts in sections.items():
        parts += [f"### {heading}", "\n".join(f"- {line(text)}" for text in texts)]
    return "\n\n".join(parts) + "\n"
