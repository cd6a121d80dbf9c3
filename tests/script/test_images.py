"""Which stand-in data sets hold images, and which stand-in models take them."""

import pytest

from pytest_zero3.script.rank import images
from tests.cli.test_run import run
from tests.nightly import nightly


@pytest.mark.parametrize(
    ("mixed", "expected"),
    [(["acme/a", "acme/b"], [1, 1]), (["acme/alpaca", "acme/LaTeX_OCR"], [0, 1])],
)
def test_a_mix_is_of_text_and_images_where_its_names_say_so(monkeypatch, mixed, expected):
    monkeypatch.setattr(images, "seeing", {"qwen2_vl"})
    assert [images.choose(None, "chat", name, mixed)[1] for name in mixed] == expected


SEES = """
import sys, transformers
from PIL import Image
arguments = transformers.TrainingArguments("out")
processor = transformers.AutoProcessor.from_pretrained("x")
model = transformers.AutoModelForImageTextToText.from_pretrained("x")
if hasattr(processor, "image_processor"):
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "hi"}]}]
    text = processor.apply_chat_template(asked, tokenize=False)
    batch = processor(text=[text], images=[[Image.new("RGB", (56, 56))]], return_tensors="pt")
    print("markers:", int((batch["input_ids"] == model.config.image_token_id).sum()) > 1)
"""


def seeing(folder, kind):
    words = "--tiny", "--zero-stage=3", "--with=torchvision==0.28.0", f"--model=x={kind}"
    return run(folder, *words, "HF_HUB_OFFLINE=1", "train.py", script=SEES)


@nightly
@pytest.mark.parametrize(
    "kind",
    ["minicpmv4_6", "minimax_m3_vl", "glm_ocr"],
    ids=["asks_the_tokenizer", "spells_its_own", "borrows_a_processor"],
)
def test_a_processor_gets_the_markers_that_it_needs(tmp_path, kind):
    status, text = seeing(tmp_path, kind)
    assert (status, "markers: True" in text) == (0, True)


@nightly
def test_a_sound_verdict_says_where_no_processor_took_images(tmp_path):
    status, text = seeing(tmp_path, "kosmos-2")
    assert (status, text.endswith("but the vision tower did not run\n")) == (0, True)


READS_PATHS = """
import json
from PIL import Image
rows = json.load(open("data/mix.json"))[:4]
for row in (each for each in rows if "image" in each):
    assert row["conversations"][0]["value"].startswith("<image>\\n")
    Image.open("/acme/images/" + row["image"]).load()
print("images:", sum("<image>" in str(each["conversations"]) for each in rows))
"""


@nightly
@pytest.mark.parametrize(("data", "count"), [((), 4), (("--data=some-images",), 2)])
def test_a_script_that_opens_images_by_itself_gets_their_paths(tmp_path, data, count):
    _, text = run(tmp_path, "--tiny", "--zero-stage=3", *data, "train.py", script=READS_PATHS)
    assert f"[rank 0] images: {count}\n" in text
