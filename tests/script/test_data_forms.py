import json

import pytest

from pytest_zero3 import Zero3Error
from pytest_zero3.script.data_forms import FORMS, checked, parse_data, read_rows, rows

ROWS = [{"text": "café, to go", "label": 1}, {"text": "tea", "label": 0}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", LINES),
        ("a.jsonl", LINES.replace("\n", ",\r\n\r\n")),
        ("sample", f"```json\n{LINES}\n```"),
        ("a.csv", 'text,label\r\n"café, to go",1\r\n\r\ntea,0\r\n,\r\n'),
        ("a.CSV", "text; label;\ncafé, to go; 1;\ntea; 0;\n"),
        ("a.csv", "sep=;\ntext;label\ncafé, to go;1.0\ntea;0E+00"),
        ("a.tsv", "text\tlabel\ncafé, to go\t1\ntea\t0"),
    ],
)
def test_a_sample_as_people_save_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_rows(str(tmp_path / name)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", "", "no rows"),
        ("a.json", LINES[:-3], "line 2"),
        ("a.json", "[1, 2]", "not objects"),
        ("a.csv", "My data\ntext,label\ntea,0", "line 2 has 2 cells, and the header 1"),
        ("a.csv", "text,text\na,b", "one name"),
        ("a.txt", "x" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_sample_that_cannot_be_read_is_refused_at_once(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(Zero3Error, match=cause):
        checked({"x": name}, tmp_path)


def test_names_forms_and_files(tmp_path):
    (tmp_path / "rows.txt").write_text("one\n\ntwo\n")
    given = parse_data(["Chat", "s3://b/x?a=1 = rows.txt"])
    assert checked(given, tmp_path) == {"*": "chat", "s3://b/x?a=1": str(tmp_path / "rows.txt")}
    assert read_rows(str(tmp_path / "rows.txt")) == [{"text": "one"}, {"text": "two"}]
    with pytest.raises(Zero3Error, match="'dialogue' is neither a file nor a form"):
        checked({"x": "dialogue"}, tmp_path)


def test_utf_8_is_read_as_that_however_rare_its_characters(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"text": "凹抉厕咎凹抉厕咎", "label": 1}\n', encoding="utf-8"
    )
    assert read_rows(str(tmp_path / "a.jsonl"))[0]["text"] == "凹抉厕咎凹抉厕咎"


def test_a_history_is_pairs_and_a_judged_form_has_yes_or_no():
    assert [len(pair) for pair in rows(["history"])[0]["history"]] == [2]
    assert [repr(row["label"]) for row in rows(FORMS["unpaired"])[:2]] == ["False", "True"]
    assert [row["labels"] for row in rows(FORMS["stepwise"])[:2]] == [[True, False], [True, True]]
