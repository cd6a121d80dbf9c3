"""Rank files are read and cast without torch, so torch is the oracle for both."""

import gc
import os
import zipfile
from collections.abc import Mapping

import psutil
import pytest
import torch

from pytest_zero3.weights.formats.stored_archive import read_stored
from pytest_zero3.weights.formats.unpickle import unpickle
from pytest_zero3.weights.stored import Stored

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def tensors_in(content, name=""):
    if isinstance(content, torch.Tensor | Stored):
        yield name, content if isinstance(content, torch.Tensor) else content.tensor()
    elif isinstance(content, Mapping | list | tuple):
        for key, each in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from tensors_in(each, f"{name}/{key}")


def assert_read_as_torch_does(path):
    ours, theirs = dict(tensors_in(read_stored(path))), dict(tensors_in(unpickle(path)[0]))
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["stage2", "stage3", "trainer-lora"])
def test_real_rank_files_are_read_as_torch_reads_them(made, name):
    files = list((made / name).rglob("*_states.pt"))
    assert len(files) > 2
    for file in files:
        assert_read_as_torch_does(file)


def test_every_common_kind_of_tensor_is_read(tmp_path):
    flat = torch.arange(24.0)
    marked, parameter = flat.clone(), torch.nn.Parameter(flat.clone())
    marked.ds_id = parameter.ds_id = "0"
    dtypes = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
    content = [
        *(flat.to(dtype) for dtype in dtypes),
        *(flat[3:9].view(2, 3), flat[5], flat[:0], flat.view(1, 24).T, torch.empty(0, 4).T),
        *(marked, parameter, torch.nn.Parameter(flat)),
    ]
    torch.save(content, tmp_path / "file.pt")
    assert_read_as_torch_does(tmp_path / "file.pt")


class Runs:
    def __reduce__(self):
        return os.getpid, ()


UNUSUAL = {
    "transposed": lambda: torch.ones(2, 3).T,
    "expanded": lambda: torch.ones(1).expand(10**12),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "meta": lambda: torch.empty(3, device="meta"),
    "float8": lambda: torch.ones(3).to(torch.float8_e4m3fn),
    "negated": lambda: torch.ones(1, dtype=torch.cfloat).conj().imag,
    "command": Runs,
}


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_what_is_unusual_is_left_to_torch(tmp_path, make):
    torch.save({"plain": torch.ones(3), "odd": make()}, tmp_path / "file.pt")
    assert read_stored(tmp_path / "file.pt") is None


def test_a_storage_that_is_cut_short_is_not_read_past(tmp_path):
    torch.save({"w": torch.ones(64)}, tmp_path / "whole.pt")
    with (
        zipfile.ZipFile(tmp_path / "whole.pt") as whole,
        zipfile.ZipFile(tmp_path / "cut.pt", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 128 if "/data/" in name else None])
    assert read_stored(tmp_path / "cut.pt") is None


def test_a_file_holds_no_descriptor_and_its_mapping_goes_with_its_last_tensor(tmp_path):
    def is_mapped():
        return any(each.path == str(path) for each in psutil.Process().memory_maps())

    torch.save({"w": torch.ones(64)}, path := tmp_path / "file.pt")
    view = read_stored(path)["w"][:8].tensor()
    gc.collect()
    assert is_mapped()
    assert str(path) not in [each.path for each in psutil.Process().open_files()]
    assert view.sum() == 8
    del view
    gc.collect()
    assert not is_mapped()


def test_the_cast_to_bfloat16_is_torchs_for_every_kind_of_value():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (high[:, None] | low).view(torch.float32)
    ours, theirs = Stored.of(values).cast("bfloat16").tensor(), values.bfloat16()
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(*(each[~values.isnan()].view(torch.int16) for each in (ours, theirs)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_only_nan_and_infinity_are_not_finite(dtype):
    limits = torch.finfo(dtype)
    usual = [0.0, -0.0, limits.max, limits.min, limits.tiny]
    assert Stored.of(torch.tensor(usual, dtype=dtype)).is_finite()
    assert Stored.of(torch.empty(0, dtype=dtype)).is_finite()
    for odd in ("inf", "-inf", "nan", "-nan"):
        assert not Stored.of(torch.tensor([*usual, float(odd)], dtype=dtype)).is_finite()


def test_giving_back_pages_never_erases_a_tensor_on_the_heap():
    tensor = torch.ones(1 << 20)
    for _ in range(2):
        Stored.of(tensor, is_mapped=True).release()
    assert tensor.all()
