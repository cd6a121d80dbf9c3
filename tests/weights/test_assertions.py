"""The assertions and snapshots, on mappings and single files."""

import argparse
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_file

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights import (
    WeightsError,
    assert_full_shapes,
    assert_same_weights,
    check_weights,
    count_parameters,
    read_weights,
    snapshot,
)
from pytest_zero3.weights.findings import KINDS, finding
from pytest_zero3.weights.render import render
from tests.weights.helpers import codes, only


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.BatchNorm1d(5))


@pytest.fixture
def state(model):
    return dict(snapshot(model))


def test_nothing_never_passes(tmp_path, state):
    (tmp_path / "folder").mkdir()
    torch.save({}, tmp_path / "empty.bin")
    torch.save({"state_dict": {}, "epoch": 1}, tmp_path / "empty.ckpt")
    save_file({}, tmp_path / "empty.safetensors")
    cases = {"folder": "nothing-saved", "absent": "nothing-saved"}
    cases |= {f"empty.{suffix}": "no-tensors" for suffix in ("bin", "ckpt", "safetensors")}
    for saved, code in [({}, "no-tensors"), *((tmp_path / name, cases[name]) for name in cases)]:
        with pytest.raises(AssertionError, match=code):
            assert_full_shapes(saved)
        for reference in (state, {}):
            with pytest.raises(AssertionError, match=code):
                assert_same_weights(saved, reference)


def test_placeholders_do_not_vouch_for_placeholders(state):
    hollow = {key: torch.empty(0) for key in state}
    assert codes(hollow, hollow) == ["empty-tensors"]
    with pytest.raises(Zero3Error, match="reference holds no values"):
        assert_same_weights(state, hollow)


def test_a_tensor_that_the_reference_also_has_empty_is_sound(state):
    state["spare"] = torch.empty(0)
    assert codes(state) == ["empty-tensors"]
    assert codes(state, state, values=True) == []


def test_meta_tensors_are_placeholders(state, tmp_path):
    torch.save({key: tensor.to("meta") for key, tensor in state.items()}, tmp_path / "meta.pt")
    assert codes(tmp_path, state) == ["empty-tensors"]


def test_full_shapes_ignores_values_and_same_weights_does_not(state):
    other = {**state, "0.weight": state["0.weight"] + 1}
    assert_full_shapes(other, state)
    with pytest.raises(WeightsError, match=r"0\.weight"):
        assert_same_weights(other, state)


def test_tolerance(state):
    near = {**state, "0.weight": state["0.weight"] * 1.001}
    assert codes(near, state, rtol=0.002) == codes(near, state, atol=0.001) == []
    assert codes(near, state, rtol=0.0005)
    assert codes({"n": torch.tensor(2**60 + 1)}, {"n": torch.tensor(2**60)}, atol=5)


def test_a_trip_through_a_narrower_float_is_told(state):
    rounded = {**state, "0.weight": state["0.weight"].bfloat16().float()}
    assert "rounded to bfloat16" in only(rounded, state).message


def test_a_cast_that_overflows_is_not_sound():
    truth = {"w": torch.tensor([1.0, 1e6])}
    assert codes({"w": truth["w"].half()}, truth) == ["wrong-values"]


def test_nan_is_reported_on_request_and_equals_itself():
    state = {"w": torch.tensor([1, torch.nan, torch.inf]), "causal_mask": torch.tensor(-torch.inf)}
    assert codes(state, state) == []
    found = only(state, values=True)
    assert (found.code, found.keys) == ("non-finite", ("w",))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).to(torch.float8_e4m3fn),
        torch.arange(6.0).to(torch.complex64),
        torch.eye(3).to_sparse(),
        torch.arange(6.0).view(2, 3).T,
        torch.tensor([True, False]),
        torch.tensor([1, 2], dtype=torch.uint16),
        torch.tensor(2.5),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_unusual_tensors_are_compared_too(tensor, tmp_path):
    torch.save({"t": tensor}, tmp_path / "t.pt")
    assert codes(tmp_path, {"t": tensor}, values=True) == []
    assert only({"t": torch.zeros_like(tensor)}, tmp_path).keys == ("t",)


def test_numpy_arrays_are_weights(state):
    assert codes({key: tensor.numpy() for key, tensor in state.items()}, state) == []


def test_a_large_file_reads_the_same_twice_and_differs_in_its_last_value(tmp_path):
    truth = {"w": torch.rand(1500, 1500)}
    torch.save(truth, tmp_path / "w.pt")
    saved = read_weights(tmp_path)
    saved["w"].zero_()
    assert torch.equal(saved["w"], truth["w"])
    truth["w"][-1, -1] = 5
    assert only(saved, truth).expected == "5 at [1499, 1499]"


def test_a_prefix_on_either_side_is_one_finding_and_hides_no_other(state):
    prefixed = {f"model.net.{key}": tensor for key, tensor in state.items()}
    assert "starts with 'model.net.'" in only(prefixed, state).message
    assert "lacks 'model.net.'" in only(state, prefixed).message
    prefixed["model.net.0.weight"] = torch.empty(0)
    assert codes(prefixed, state) == ["key-prefix", "empty-tensors"]


def test_a_view_of_a_flat_buffer_warns_and_passes(tmp_path):
    flat = torch.rand(100_000)
    torch.save({"a": flat[:10]}, tmp_path / "part.bin")
    with pytest.warns(UserWarning, match="bloated-file"):
        assert_full_shapes(tmp_path / "part.bin")
    torch.save({"a": flat[:10], "b": flat[10:], "c": flat[10:]}, tmp_path / "all.bin")
    assert codes(tmp_path / "all.bin") == []


def test_other_files_in_the_folder_are_not_taken_for_weights(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "net.pt")
    torch.save(torch.optim.AdamW(model.parameters()).state_dict(), tmp_path / "adam.pt")
    torch.save(argparse.Namespace(lr=1), tmp_path / "args.pt")
    (tmp_path / "tokens.bin").write_bytes(bytes(range(200)))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert_full_shapes(tmp_path)
    assert_same_weights(tmp_path, model)


def test_unrelated_sets_of_weights_are_not_guessed_between(state, tmp_path):
    torch.save(state, tmp_path / "actor.pt")
    torch.save(state, tmp_path / "critic.pt")
    with pytest.raises(Zero3Error, match=r"several sets of weights \(actor.pt, critic.pt\)"):
        assert_same_weights(tmp_path, state)


def test_a_reference_inside_the_folder_is_not_compared_with_itself(state, tmp_path):
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "out").mkdir()
    torch.save({**state, "0.bias": torch.empty(0)}, tmp_path / "out" / "net.pt")
    assert only(tmp_path, tmp_path / "model.safetensors").expected == "[5]"


def test_settings_pickled_beside_the_weights_are_skipped(state, tmp_path):
    from lightning.fabric.utilities.data import AttributeDict

    extras = [argparse.Namespace(out=Path("x")), AttributeDict(lr=1), numpy.random.get_state()]
    torch.save({"state_dict": state, "extras": extras}, tmp_path / "last.ckpt")
    assert_same_weights(tmp_path, state)


def test_code_in_a_checkpoint_is_never_run(state, tmp_path):
    class Writes:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    mark = tmp_path / "mark.npy"
    torch.save({**state, "x": Writes(open, (str(mark), "w"))}, tmp_path / "foreign.pt")
    with pytest.raises(Zero3Error, match=r"open, which is not on the allow-list"):
        assert_full_shapes(tmp_path / "foreign.pt")
    torch.save({**state, "x": Writes(numpy.save, (str(mark), 1))}, tmp_path / "allowed.pt")
    assert_same_weights(tmp_path / "allowed.pt", state)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: assert_full_shapes(None), "None on every rank but 0"),
        (lambda m: assert_full_shapes(m), r"give its state_dict\(\)"),
        (lambda m: assert_full_shapes(""), "not a path"),
        (lambda m: assert_same_weights(m.state_dict(), None), "the reference is None"),
        (lambda m: assert_same_weights(m.state_dict(), "absent"), "the reference absent: no such"),
        (lambda m: assert_same_weights(m.state_dict(), m, rtol=-1), "rtol is -1"),
        (lambda m: snapshot(m.state_dict()), "expected a torch module"),
        (lambda m: snapshot(m.to("meta")), "meta device"),
    ],
)
def test_misuse_is_one_line_and_no_assertion_failure(model, call, message):
    with pytest.raises(Zero3Error, match=message) as caught:
        call(model)
    assert "\n" not in str(caught.value)


def test_a_snapshot_cannot_be_changed(model):
    truth, before = snapshot(model), model[0].weight.detach().clone()
    truth["0.weight"].zero_()
    torch.nn.init.zeros_(model[0].weight)
    assert torch.equal(truth["0.weight"], before)
    with pytest.raises(TypeError):
        truth["0.weight"] = before


def test_wrappers_are_seen_through(model):
    from lightning.fabric import Fabric

    compiled = torch.compile(model, backend="eager")
    for wrapped in (compiled, Fabric(accelerator="cpu").setup_module(model)):
        assert list(snapshot(wrapped)) == list(model.state_dict())
        assert count_parameters(wrapped) == 35 + 5 + 5 + 5


def test_a_failure_groups_keys_and_survives_pickling():
    state = {f"layers.{n}.q_proj.lora_A": torch.empty(0) for n in range(32)}
    with pytest.raises(WeightsError) as caught:
        assert_full_shapes(state)
    assert "layers.{0..31}.q_proj.lora_A" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).findings == check_weights(state)


def test_the_worst_failure_fits_a_screen_and_shows_every_code():
    keys = [f"{a}{b}.weight" for a in "abcdefgh" for b in "abcdefgh"]
    text = render([finding(code, path=run, keys=[*keys, run]) for code in KINDS for run in "xyz"])
    assert len(text.splitlines()) <= 30
    assert all(f"[{code}]" in text for code in KINDS)


def test_pytest_shows_no_frame_of_ours(pytester):
    pytester.makepyfile(
        "from pytest_zero3 import assert_full_shapes\ndef test(): assert_full_shapes('absent')"
    )
    result = pytester.runpytest_subprocess("--disable-plugin-autoload")
    result.stdout.fnmatch_lines(["E*[[]nothing-saved[]]*"])
    result.stdout.no_fnmatch_line("*api.py*")


def test_checking_safetensors_shapes_imports_no_torch(state, tmp_path):
    save_file(state, tmp_path / "model.safetensors")
    code = (
        "import sys; from pytest_zero3.weights import assert_full_shapes;"
        "assert_full_shapes(sys.argv[1], sys.argv[1]); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], check=False).returncode == 0


def test_the_docs_list_every_finding_with_its_severity():
    page = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    listed = dict(re.findall(r"^\| `([a-z-]+)`( \(warning\))? \|", page, re.MULTILINE))
    assert listed == {code: " (warning)" * (KINDS[code].severity == "warning") for code in KINDS}


@pytest.mark.parametrize("order", [1, -1])
def test_two_16_bit_casts_of_one_master_agree_and_its_neighbour_does_not(order):
    saved, live = (torch.float16, torch.bfloat16)[::order]
    master = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    master[:3] = torch.tensor([0, 1, 1e-7])
    reference = {"w": master.to(live)}
    assert_same_weights({"w": master.to(saved)}, reference)
    master[1] += 2**-7
    with pytest.raises(WeightsError, match="1 of 4,096 values differ"):
        assert_same_weights({"w": master.to(saved)}, reference)
