"""Stand-in data for a script that trains on speech.

Its sounds are decoded already, so no package for audio files is needed.
"""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy

from pytest_zero3.frames import source_of
from pytest_zero3.script.data_forms import CLASS_NAMES, cell
from pytest_zero3.script.plan import MADE_UP
from pytest_zero3.script.rank.journal import mark, note
from pytest_zero3.tiny.speech import RATE

#: Whisper's features take a megabyte for each.
_ROWS = 48
_SOURCE = re.compile(r"""\[["']audio["']\]|\baudio_column_name\b|\bAudio\(""")
_OPTION = re.compile(r"--(audio|text|label)_column(?:_name)?[= ](\w+)")


def is_in_use() -> bool:
    return bool(_SOURCE.search(source_of(sys.argv[0])))


def is_sound(feature: object) -> bool:
    """Whether a column of this type holds ours."""
    return isinstance(feature, dict) and {"array", "sampling_rate"} <= feature.keys()


def _tone(number: int) -> dict[str, Any]:
    """Each has another pitch and another length, of two to three seconds."""
    times = numpy.arange(2 * RATE + number * RATE // _ROWS) / RATE
    wave = 0.3 * numpy.sin(2 * numpy.pi * (200 + 20 * number) * times * (1 + times))
    return {"path": f"{number}.wav", "array": wave.astype("float32"), "sampling_rate": RATE}


def table(name: str) -> Any:
    """Sounds with a transcript and a class, as a ``Dataset``."""
    note(f"{_ROWS} made-up sounds with transcripts stand in for the data {name}")
    mark(MADE_UP)
    kinds = {"audio": "audio", "text": "text", "sentence": "text", "label": "label"}
    kinds |= {column: kind for kind, column in _OPTION.findall(" ".join(sys.argv))}
    values = {
        column: [_tone(n) if kind == "audio" else cell(kind, n) for n in range(_ROWS)]
        for column, kind in kinds.items()
    }
    datasets = sys.modules["datasets"]
    data = datasets.Dataset.from_dict(values)
    for column in (column for column, kind in kinds.items() if kind == "label"):
        data = data.cast_column(column, datasets.ClassLabel(names=[*CLASS_NAMES]))
    return data
