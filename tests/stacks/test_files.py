import datetime
from pathlib import Path

import pytest

from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks import files
from pytest_zero3.stacks.spec import INSTALLED, Override

CLEAN = 'date = 2025-03-22\n[pins]\npeft = "0.10"\n'


def read(tmp_path, content):
    path = tmp_path / "mine.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.load(str(path))


def pins(stack):
    return {pin.name: str(pin.requirement.specifier) for pin in stack.pins}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"0.10"', "0.10"),
        CLEAN.replace('"0.10"', '" ==0.10 "'),
        CLEAN.replace("peft", "PEFT"),
        CLEAN.replace("2025-03-22", '"2025-03-22"'),
        CLEAN.replace("2025-03-22", '"2025/3/22"'),
        CLEAN.replace("2025-03-22", "2025-03-22T08:00:00Z"),
        "version = 1\n" + CLEAN,
    ],
)
def test_a_file_reads_the_same_however_it_was_typed(tmp_path, text):
    (stack,) = read(tmp_path, text)
    assert (stack.name, stack.date) == ("mine", datetime.date(2025, 3, 22))
    assert pins(stack) == {"peft": "==0.10"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("dtae = 2025-03-22", "dtae: unknown key (did you mean date?)"),
        ('peft = "0.10"', "packages go under [pins]"),
        ("[pins]\npeft = 0.15.1", "in 'peft = 0.15.1'; write lines like"),
        ('[pins]\npeft =\xa0"0.15.1"', r"peft =\xa0"),
        ('[pins]\npeft = "newest"', 'pins.peft: cannot read peft = "newest"'),
        ('[pins]\npeft = ["0.1", "0.2"]', "pins.peft must be one version"),
        ('[pins]\npeft = "1"\nPEFT = "2"', "pins.PEFT is the same package as peft"),
        ("[pins]\ndate = 2025-03-22", "pins.date is a setting"),
        ('pins = ["peft==0.1"]', "pins must be a table"),
        ('date = "03/04/2025"', "date: write '03/04/2025' as year-month-day"),
        ('date = "2025-02-30"', "date: 2025-02-30 is no date"),
        ("[stacks.a]\npin = 1", "stacks.a.pin: unknown key (did you mean pins?)"),
        ("[stacks.peft-0.15.1]", "a name with dots needs quotes"),
        ("version = 2", "reads version 1, not 2"),
        ("", "defines no stack"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_key_and_the_cause(tmp_path, content, cause):
    with pytest.raises(Zero3Error) as error:
        read(tmp_path, content)
    assert str(error.value).startswith(str(tmp_path / "mine.toml"))
    assert cause in str(error.value)
    assert "\n" not in str(error.value)


def test_stacks_inherit_from_the_top_of_their_file(tmp_path):
    a, b = read(
        tmp_path,
        f'select = "peft"\n{CLEAN}trl = "*"\n[stacks.a]\n[stacks."b.1"]\ndate = 2026-01-01\n'
        'pins = { peft = ">=0.11", trl = false }',
    )
    assert (a.name, a.date.year, pins(a)) == ("a", 2025, {"peft": "==0.10", "trl": ""})
    assert (b.name, b.date.year, pins(b)) == ("b.1", 2026, {"peft": ">=0.11"})
    assert (b.without, b.select) == ({"trl"}, "peft")


def test_choosing_stacks():
    default = [stack.name for stack in files.choose(None, [])]
    assert default == ["2025-03", "2025-04", "2025-10", "2026-02", "current"]
    assert files.choose(None, ["installed", "installed"]) == [INSTALLED]
    assert files.choose(None, ["sweep-peft"]) == files.choose("sweep-peft", [])
    assert files.choose(None, ["peft-0.15.0"]) == files.choose("sweep-peft", ["peft-0.15.0"])
    with pytest.raises(Zero3Error, match=r"no stack is named 'curent' \(did you mean current\?\)"):
        files.choose(None, ["curent"])
    with pytest.raises(Zero3Error, match=r"nowhere\.toml: no such matrix file"):
        files.choose("nowhere.toml", [])


@pytest.mark.parametrize("library", ["peft", "trl", "lightning"])
def test_a_sweep_pins_the_release_that_each_stack_is_named_for(library):
    stacks = files.load(f"sweep-{library}")
    assert len(stacks) > 5
    for stack in stacks:
        assert stack.name == f"{library}-{pins(stack)[library].removeprefix('==')}"
        assert stack.select == library
        assert stack.date


def test_a_bare_word_is_a_package_and_a_path_is_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trl").mkdir()
    assert Override.parse("trl").target.name == "trl"
    assert Override.parse("./trl").target == tmp_path / "trl"
    with pytest.raises(Zero3Error, match="neither a requirement nor a path"):
        Override.parse("peft=0.15.1")
    with pytest.raises(Zero3Error, match="name the package too"):
        Override.parse("git+https://example.invalid/peft")


@pytest.mark.parametrize(
    ("typed", "meant"), [('"3.13"', "3.13"), ("3.10", "3.10"), ('"Python 3.12.4"', "3.12.4")]
)
def test_a_stack_may_choose_its_python(tmp_path, typed, meant):
    (file := tmp_path / "mine.toml").write_text(
        f'python = {typed}\n[stacks.a]\n[stacks.b]\npython = "env/python"'
    )
    assert [stack.python for stack in files.load(str(file))] == [
        meant,
        str(tmp_path / "env" / "python"),
    ]


@pytest.mark.parametrize("typed", ['["3.10", "3.13"]', '">=3.10"', "3", "true"])
def test_a_python_that_is_not_one_version_is_refused(tmp_path, typed):
    (file := tmp_path / "mine.toml").write_text(f"python = {typed}")
    with pytest.raises(Zero3Error, match="python: write one version"):
        files.load(str(file))
