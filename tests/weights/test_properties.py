"""Any sound state dict passes in every format, and any one corruption of it is found and named."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from pytest_zero3.weights import WeightsError, assert_same_weights, check_weights, read_weights
from pytest_zero3.weights.names import grouped

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
names = st.from_regex(r"(enc|dec)\.[0-9]{1,2}\.(w|u|gain|é)", fullmatch=True)


@st.composite
def state_dicts(draw):
    """Any tensors, and two float matrices under ``victim`` and ``other``."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    state = {}
    for name in draw(st.lists(names, max_size=5, unique=True)):
        shape = draw(st.lists(st.integers(1, 5), max_size=3))
        dtype = draw(st.sampled_from([*FLOATS, torch.int64, torch.uint8, torch.bool]))
        state[name] = (torch.rand(shape, generator=generator) * 100).to(dtype)
    shape, dtype = draw(st.tuples(*[st.integers(6, 12)] * 2)), draw(st.sampled_from(FLOATS))
    for name in ("victim", "other"):
        state[name] = torch.randn(shape, generator=generator).to(dtype)
    return {name: state[name] for name in draw(st.permutations(list(state)))}


def sharded(write, name):
    def save(state, folder):
        stem, suffix = name.split(".")
        keys, weight_map = list(state), {}
        for number, part in enumerate((keys[::2], keys[1::2]), 1):
            file = f"{stem}-{number:05}-of-{min(2, len(keys)):05}.{suffix}"
            if part:
                write({key: state[key] for key in part}, folder / file)
            weight_map.update(dict.fromkeys(part, file))
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return save


def nested(key, name):
    return lambda state, folder: torch.save({key: state, "step": 3}, folder / name)


FORMATS = {
    "mapping": None,
    "safetensors": lambda state, folder: save_file(state, folder / "model.safetensors"),
    "bin": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
    "legacy": lambda state, folder: torch.save(
        state, folder / "old.pth", _use_new_zipfile_serialization=False
    ),
    "ckpt": nested("state_dict", "last.ckpt"),
    "module": nested("module", "weights.pt"),
    "model": nested("model", "weights.pth"),
    "sharded-safetensors": sharded(save_file, "model.safetensors"),
    "sharded-bin": sharded(torch.save, "pytorch_model.bin"),
}


@contextmanager
def saved_as(format, state):
    with tempfile.TemporaryDirectory() as folder:
        if FORMATS[format]:
            FORMATS[format](state, Path(folder))
        yield folder if FORMATS[format] else state


@pytest.mark.parametrize("format", FORMATS)
@seeded
@given(state=state_dicts(), cast=st.sampled_from([None, *FLOATS]))
def test_a_sound_state_dict_passes(format, state, cast):
    written = {k: t.to(cast) if cast and t.is_floating_point() else t for k, t in state.items()}
    with saved_as(format, written) as saved:
        assert check_weights(saved, values=True) == []
        assert check_weights(saved, state, values=True) == []
        assert check_weights(written, saved) == []
        if FORMATS[format]:
            torch.testing.assert_close(dict(read_weights(saved)), written, rtol=0, atol=0)


def one_value(value):
    def corrupt(state, draw):
        tensor = state["victim"].clone()
        place = draw(st.integers(0, tensor.numel() - 1))
        tensor.view(-1)[place] = value(tensor.view(-1)[place])
        return {"victim": tensor}

    return corrupt


def one_rank(state, draw):
    tensor, size = state["victim"].clone(), draw(st.integers(2, 4))
    tensor.view(-1).chunk(size)[draw(st.integers(0, size - 1))].fill_(99)
    return {"victim": tensor}


def shard(state, draw):
    return {"victim": state["victim"].flatten().chunk(draw(st.integers(1, 8)))[0].clone()}


def noise(state, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(state["victim"].shape, generator=generator).to(state["victim"].dtype)


# Each gives the keys to replace, with None for one to drop.
CORRUPTIONS = {
    "dropped": ("missing-keys", lambda s, _: {"victim": None}),
    "added": ("unexpected-keys", lambda s, _: {"victim.copy": s["victim"].clone()}),
    "placeholder": ("empty-tensors", lambda s, _: {"victim": s["victim"].new_empty(0)}),
    "shard": ("partial-tensors", shard),
    "grown": ("wrong-shape", lambda s, _: {"victim": s["victim"].repeat(2, 1)}),
    "integer": ("wrong-dtype", lambda s, _: {"victim": s["victim"].int()}),
    "last-bit": ("wrong-values", one_value(lambda x: torch.nextafter(x, x + 1))),
    "nan": ("wrong-values", one_value(lambda x: torch.nan)),
    "zeroed": ("wrong-values", lambda s, _: {"victim": torch.zeros_like(s["victim"])}),
    "garbage": ("wrong-values", lambda s, _: {"victim": noise(s, 5000)}),
    "stale": ("stale-values", lambda s, _: {"victim": s["victim"] + noise(s, 5001) / 10}),
    "swapped": ("swapped-values", lambda s, _: {"victim": s["other"], "other": s["victim"]}),
    "copied": ("swapped-values", lambda s, _: {"victim": s["other"].clone()}),
    "one-rank": ("wrong-rank-slice", one_rank),
    "wrapped": (
        "wrapper-name-in-keys",
        lambda s, _: {"victim": None, "_orig_mod.victim": s["victim"]},
    ),
    "prefixed": (
        "key-prefix",
        lambda s, _: {**dict.fromkeys(s), **{f"module.{key}": s[key] for key in s}},
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@seeded
@given(state=state_dicts(), format=st.sampled_from(list(FORMATS)), data=st.data())
def test_one_corruption_is_found_and_named(corruption, state, format, data):
    code, corrupt = CORRUPTIONS[corruption]
    changes = corrupt(state, data.draw)
    broken = {key: tensor for key, tensor in {**state, **changes}.items() if tensor is not None}
    with saved_as(format, broken) as saved, pytest.raises(WeightsError) as caught:
        assert_same_weights(saved, state)
    (finding,) = caught.value.findings
    assert finding.code == code
    assert set(finding.keys) == (changes.keys() & broken.keys() or {"victim"})
    assert f"[{code}]" in str(caught.value)
    assert "victim" in str(caught.value)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "mapping"])
@seeded
@given(state=state_dicts(), data=st.data())
def test_a_file_cut_anywhere_is_damaged(format, state, data):
    with saved_as(format, state) as folder:
        file = data.draw(st.sampled_from(sorted(Path(folder).iterdir())))
        content = file.read_bytes()
        file.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
        found = [(finding.code, finding.path) for finding in check_weights(folder)]
        assert found == [("damaged-file", str(file))]


def expand(pattern):
    head, brace, rest = pattern.partition("{")
    if not brace:
        return [pattern]
    spans, tail = rest.split("}", 1)
    ends = [[int(end) for end in span.split("..")] for span in spans.split(",")]
    numbers = [number for span in ends for number in range(span[0], span[-1] + 1)]
    return [f"{head}{number}{end}" for number in numbers for end in expand(tail)]


@settings(seeded, max_examples=100)
@given(st.sets(st.from_regex(r"[ab]\.[0-3](\.e0?[0-3])?(\.w)?", fullmatch=True)))
def test_grouped_keys_expand_to_exactly_the_keys(keys):
    assert sorted(key for pattern in grouped(keys) for key in expand(pattern)) == sorted(keys)
