"""A few steps on real data meet its rare kind of row."""

import datasets
import pytest

from pytest_zero3.script.rank import mixing


@pytest.fixture(autouse=True)
def notes(monkeypatch):
    monkeypatch.setattr(mixing, "note", (said := []).append)
    return said


def rows(rare, usual, count=40):
    cells = [rare if number >= count - 2 else usual for number in range(count)]
    return datasets.Dataset.from_dict({"images": cells, "number": range(count)})


@pytest.mark.parametrize(("rare", "usual"), [(["a.png"], None), ([], ["a.png"]), ("a.png", None)])
def test_the_rare_kind_becomes_half(rare, usual, notes):
    mixed = mixing.balanced(rows(rare, usual))
    assert list(mixed["number"])[:6] == [0, 38, 1, 39, 2, 38]
    assert mixing.balanced(mixed) is mixed
    assert len(notes) == 1


def test_no_image_is_opened():
    data = rows({"path": "absent.png", "bytes": None}, None).cast_column("images", datasets.Image())
    assert len(mixing.balanced(data)) == 76


@pytest.mark.parametrize("data", [rows(["a"], ["b"]), rows(["a"], [], 5), [{"images": []}], None])
def test_other_data_stays(data):
    assert mixing.balanced(data) is data
