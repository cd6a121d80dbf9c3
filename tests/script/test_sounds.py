"""Scripts that train on speech, with no sound at hand."""

import json

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import entries

pytestmark = nightly

SCRIPT = """
import datasets, torch, transformers
config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": STAGE}}
config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
arguments = transformers.Seq2SeqTrainingArguments(
    "out", deepspeed=config, report_to=[], save_strategy="no", remove_unused_columns=False
)
processor = transformers.AutoProcessor.from_pretrained(NAME)
extractor = transformers.AutoFeatureExtractor.from_pretrained(NAME)
model = transformers.AUTO.from_pretrained(NAME)
data = datasets.load_dataset("acme/voices", split="train")
assert data.features["audio"].sampling_rate == extractor.sampling_rate
assert len(data.features["language"].names) == 2
data = data.cast_column("audio", datasets.Audio(sampling_rate=16000))

def collate(rows):
    sounds = [row["audio"]["array"] for row in rows]
    batch = extractor(sounds, sampling_rate=16000, return_tensors="pt")
    texts = [row["sentence"] for row in rows]
    return {**batch, "labels": processor.tokenizer(texts, return_tensors="pt").input_ids}

trainer = transformers.Trainer(model, arguments, train_dataset=data, data_collator=collate)
trainer.train()
trainer.save_model()
if "whisper" in NAME:
    features = collate([data[0]])["input_features"]
    made = model.generate(features, language="hindi", task="transcribe", max_new_tokens=3)
    print("transcribed:", len(processor.batch_decode(made)))
"""


@pytest.mark.parametrize(
    ("name", "auto", "stage"),
    [
        ("/models/whisper-large-v3", "AutoModelForSpeechSeq2Seq", 2),
        ("/models/xls-r-300m", "AutoModelForCTC", 2),
    ],
)
def test_a_speech_model_trains_on_made_up_sounds(tmp_path, name, auto, stage):
    script = SCRIPT.replace("NAME", json.dumps(name)).replace("AUTO", auto)
    script = script.replace("STAGE", str(stage))
    status, text = run(
        tmp_path,
        "--tiny",
        "--narrow=0",
        "train.py",
        "--label_column_name",
        "language",
        script=script,
    )
    assert (status, entries(text, "model.safetensors")[0][0]) == (0, "whole")
    assert "48 made-up sounds" in text
    assert "all zero" not in text
    assert ("transcribed: 1" in text) == ("whisper" in name)
