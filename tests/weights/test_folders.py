"""Folders as people have them: other files beside a model, unfinished saves, and odd pickles."""

import collections
import enum
import functools
import json
import os
import pickle
import shutil
from dataclasses import dataclass

import numpy
import pytest
import torch
from safetensors.torch import save_file

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights import assert_same_weights, check_weights
from pytest_zero3.weights.checker import Checker
from tests.weights.helpers import codes, llama, only

STATE = {"w": torch.arange(4.0).view(2, 2)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
INDEX = json.dumps({"weight_map": {"w": "absent-00001-of-00001.bin"}}).encode()


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "out")
    return tmp_path / "out"


def write(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("distutils-precedence.pth", b"import os\n"),
        ("vocab.pt", pickle.dumps({"a": 1})),
        ("grad_scaler.pt", {}),
        ("model.bin", b"\6\0\0\0TransformerSpec"),
        ("pytorch_model.bin", POINTER),
        ("pytorch_model.bin.index.json", INDEX),
        ("model.safetensors.index.json", INDEX),
    ],
)
def test_an_unrelated_file_is_passed_over_and_listed(folder, name, content):
    write(folder / name, content)
    checker = Checker()
    assert [each.findings for each in checker.results(folder)] == [[]]
    assert list(checker.passed_over) == [folder / name]
    assert codes(folder / name), "by itself it is still judged"


def test_token_data_that_starts_like_a_pickle_is_not_read(folder):
    numpy.arange(640, 999, dtype="uint16").tofile(folder / "train.bin")
    assert codes(folder) == []


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("adapter.pt", {}, "no-tensors"),
        ("best_model.pt", b"<html>Not found</html>", "damaged-file"),
        ("other.pt", b"", "damaged-file"),
        ("other.pt", bytes(100), "damaged-file"),
        ("other.pt", b"PK\3\4 and no more", "damaged-file"),
        ("other.pt", {"w": torch.empty(0)}, "empty-tensors"),
    ],
)
def test_broken_weights_beside_a_model_are_still_broken(folder, name, content, code):
    write(folder / name, content)
    assert codes(folder) == [code]


def test_an_index_that_the_loader_would_prefer_must_have_its_shards(tmp_path):
    torch.save(STATE, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors.index.json").write_bytes(INDEX)
    assert codes(tmp_path) == ["missing-file"]


def test_a_variant_is_not_compared(folder):
    other = llama()
    other.lm_head.weight.data += 1
    save_file(other.state_dict(), folder / "model.ema.safetensors")
    assert_same_weights(folder, llama())
    assert codes(folder / "model.ema.safetensors", llama())


@pytest.mark.parametrize("left", [[], ["config.json"], ["config.json", "generation_config.json"]])
def test_a_newest_checkpoint_without_weights_is_broken(folder, tmp_path, left):
    first = folder.rename(tmp_path / "checkpoint-9")
    (last := tmp_path / "checkpoint-10").mkdir()
    for name in left:
        shutil.copy(first / name, last)
    finding = only(tmp_path)
    assert (finding.code, finding.path) == ("missing-file", str(last / "model.safetensors"))


def test_a_newest_checkpoint_that_is_a_link_to_the_final_model_is_sound(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "checkpoint-9")
    (tmp_path / "checkpoint-10").symlink_to(folder)
    assert codes(tmp_path) == []


def test_none_in_place_of_the_state_dict(tmp_path):
    torch.save({"model": None, "rng": torch.get_rng_state()}, tmp_path / "last.pt")
    assert codes(tmp_path) == ["no-tensors"]


def test_no_tensors_as_an_old_safetensors_writes_that(tmp_path):
    header = b'{},"__metadata__":{"format":"pt"}}'.ljust(40)
    file = tmp_path / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    assert codes(tmp_path) == ["no-tensors"]
    file.write_bytes(file.read_bytes()[:-3])
    assert codes(tmp_path) == ["damaged-file"]


def test_placeholders_in_a_second_copy_of_the_weights(tmp_path):
    metrics = {"seen": torch.empty(0)}
    torch.save({"model": STATE, "ema": STATE, "metrics": metrics}, tmp_path / "last.pt")
    assert codes(tmp_path) == []
    torch.save({"model": STATE, "ema": {"w": torch.empty(0)}}, tmp_path / "last.pt")
    assert (only(tmp_path).code, only(tmp_path).keys) == ("empty-tensors", ("ema.w",))


@pytest.mark.parametrize("size", [3, 0])
@pytest.mark.parametrize(
    "form",
    [
        lambda head: {"model": STATE, "head": head},
        lambda head: (7, {f"head.{k}": head[k] for k in head}),
    ],
    ids=["beside_the_model", "in_a_tuple"],
)
def test_a_head_in_a_file_of_the_users_own_form(tmp_path, form, size):
    torch.save(form({"weight": torch.arange(1.0, size + 1)}), tmp_path / "last.pt")
    assert codes(tmp_path) == ([] if size else ["empty-tensors"])


class Settings(dict):
    pass


class Steps(list):
    pass


class Kind(enum.Enum):
    LORA = 1


@dataclass
class Slots:
    __slots__ = ("rate",)
    rate: float


@pytest.mark.parametrize("as_zip", [True, False])
def test_objects_of_any_class_beside_the_weights_are_made_inert(tmp_path, as_zip):
    extras = [
        *(collections.defaultdict(list, a=[1]), collections.deque([1]), range(3), frozenset("a")),
        *(slice(1), Settings(a=Steps([1, 2])), Kind.LORA, Slots(0.1)),
        torch.nn.GELU() if as_zip else None,  # The old format stores a module's source.
        functools.partial(torch.optim.SGD, lr=1),
    ]
    content = {"state_dict": STATE, "hyper_parameters": extras}
    torch.save(content, tmp_path / "last.ckpt", _use_new_zipfile_serialization=as_zip)
    assert_same_weights(tmp_path, STATE)


class Packed(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": torch.nn.Linear(2, 2), "epoch": torch.tensor(3)}, "pickled model object"),
        ({"net": torch.nn.Linear(2, 2)}, "pickled model object"),
        (torch.nn.Linear(2, 2), "pickled model object"),
        ({**STATE, "v": torch.ones(2).as_subclass(Packed)}, "tensors of a class of their own"),
    ],
)
def test_weights_inside_an_inert_object_are_not_called_sound(tmp_path, content, message):
    torch.save(content, tmp_path / "last.pt")
    with pytest.raises(Zero3Error, match=message):
        check_weights(tmp_path)


@pytest.mark.zero(stage=3)
def test_dtensors_in_a_torch_file_have_no_verdict(zero_world, tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(zero_world.device.type, (zero_world.size,))
    torch.save({"w": distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)])}, tmp_path / "rank.pt")
    with pytest.raises(Zero3Error, match=r"DTensors?, as FSDP"):
        check_weights(tmp_path)


def test_a_folder_whose_name_is_not_utf_8(folder, tmp_path):
    torch.save(STATE, folder / "more.pt")
    assert codes(folder.rename(tmp_path / os.fsdecode(b"caf\xe9")), values=True) == []


def test_folders_nested_without_end_are_refused(tmp_path):
    tmp_path.joinpath(*"d" * 100).mkdir(parents=True)
    with pytest.raises(Zero3Error, match="more than 64 deep"):
        check_weights(tmp_path)


@pytest.mark.parametrize("kind", ["null", '"LORA"'])
@pytest.mark.parametrize(("rows", "found"), [(2, []), (0, ["empty-tensors"])])
def test_a_tuner_of_ms_swift_is_not_held_to_pefts_names(tmp_path, rows, found, kind):
    weight = torch.ones(2, 4) if rows else torch.ones(0)
    save_file({"model.q.lora_A.default.weight": weight}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(f'{{"peft_type": {kind}, "swift_type": "LORA"}}')
    assert list(codes(tmp_path)) == found
