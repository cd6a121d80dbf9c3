from pathlib import Path

import pytest

from pytest_zero3.repro.render import scrub


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (f"login('hf_{'a' * 30}')", "login('***')"),
        ("train.py --hub-token abc --max_tokens 5", "train.py --hub-token *** --max_tokens 5"),
        ('"api_key": "0123456789abcdef"', '"api_key": "***"'),
        ("it said open-sesame-1", "it said ***"),
        ("/home/ann/run/ds.json /Users/bo/x C:\\Users\\cy\\x", "~/run/ds.json ~/x ~\\x"),
        (f"{Path.home()}/.cache/x", "~/.cache/x"),
        ("embed_tokens.weight pad_token_id=151643", "embed_tokens.weight pad_token_id=151643"),
    ],
)
def test_scrub(text, clean, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "open-sesame-1")
    assert scrub(text) == clean
