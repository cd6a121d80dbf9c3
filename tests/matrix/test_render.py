import json
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_zero3.errors import Zero3Error
from pytest_zero3.matrix import markdown, page, picture, results, terminal
from pytest_zero3.matrix.results import StackResult
from pytest_zero3.matrix.run import narrow
from pytest_zero3.output.text import command_line
from pytest_zero3.stacks import arguments

ODD = "<img src=x> | *a* `b` [c](d) _e_ &amp; ``` </details>"


def entry(scenario, outcome, stage=3, file="test_a.py", **more):
    failure = {"phase": "call", "type": "AssertionError", "message": "empty", "text": "long story"}
    return {
        "nodeid": f"{file}::{scenario}[zero{stage}-ws2]",
        "scenario": scenario,
        "stage": stage,
        "world_size": 2,
        "outcome": outcome,
        "failure": failure if outcome in ("failed", "known-bug") else None,
        "command": f"zero3 again {scenario}",
        **more,
    }


def stack(name, *tests, status="passed", **more):
    return StackResult(name, status, f"zero3 matrix --stack {name}", tests=list(tests), **more)


GRID = [
    stack(
        "old",
        entry("test_save", "passed", 2),
        entry("test_save", "known-bug", known_bug="b"),
        entry("test_load", "skipped", reason="no trl"),
        known_bugs=[{"id": "b", "title": "Empty", "advice": "Upgrade.", "status": "present"}],
    ),
    stack("new", entry("test_save", "passed", 2), entry("test_save", "failed"), status="failed"),
    stack("gone", status="not-built", problem="no release 9"),
]


class Page(HTMLParser):
    """The tags of a page, its words, and the words of the panel behind each mark."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.words, self.marks, self.panels, self._panel = [], "", {}, {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        if tag == "section":
            self._panel = attributes["id"]
        if tag == "button" and "aria-label" in attributes:
            self.marks[attributes["aria-label"]] = attributes["popovertarget"]

    def handle_data(self, data):
        self.words += data
        self.panels[self._panel] = self.panels.get(self._panel, "") + data


def rows(text):
    return {line.split()[0]: line.split()[1:] for line in text.splitlines() if line[:5] == "test_"}


def test_the_terminal_tells_every_kind_apart_at_any_width():
    assert rows(terminal.render(GRID)) == {
        "test_save": ["pass", "known", "pass", "FAIL", "build", "build"],
        "test_load": ["skip", "build", "build"],
    }
    narrow_grid = terminal.render(GRID, width=30)
    assert rows(narrow_grid)["test_save"] == [".K", ".F", "BB"]
    assert "3. gone: could not build\n  no release 9" in narrow_grid


def test_markdown_tells_every_kind_apart():
    text = markdown.render(GRID)
    assert "| test_save | ✅🐞 | ✅❌ | 🚧🚧 |" in text
    assert "| Empty | old | Upgrade. |" in text
    assert "zero3 again test_save" in text


def test_each_mark_of_the_page_opens_its_own_story():
    found = Page(page.render(GRID))
    for mark, words in {
        "new failure": ["long story", "zero3 again test_save", "New failure on new"],
        "known bug": ["Upgrade.", "Known bug on old"],
        "skipped": ["no trl"],
        "could not build": ["no release 9", "zero3 matrix --stack gone"],
    }.items():
        assert all(word in found.panels[found.marks[mark]] for word in words), mark
    assert not {"script", "link", "img"} & set(found.tags)


def test_users_text_stays_text():
    failure = {"type": "Error", "message": ODD, "text": f"\x1b[31m{ODD}\n```\n{ODD}"}
    bug = {"id": "b", "title": ODD, "link": "javascript:x", "advice": ODD, "status": "present"}
    test = entry(ODD, "failed", failure=failure, command=ODD, known_bug="b")
    grid = [stack(ODD, test, status="failed", known_bugs=[bug], notes=[ODD], log=ODD)]
    for text in page.render(grid), MarkdownIt().enable("table").render(markdown.render(grid)):
        found = Page(text)
        assert not {"img", "em", "a"} & set(found.tags)
        assert found.words.count(ODD) >= 8
        assert "\x1b" not in text
    assert ODD in list(ElementTree.fromstring(picture.render(grid)).itertext())
    assert "\x1b" not in terminal.render(grid)


def test_commands_are_quoted_and_carry_no_token():
    words = ["--with", "a @ https://me:secret@example.invalid/a", "-k", "$(x) 'y'"]
    assert shlex.split(command_line(words)) == [
        "--with",
        "a @ https://example.invalid/a",
        *words[2:],
    ]


def test_a_large_grid_folds_away_the_rows_that_passed():
    tests = [entry(f"test_{number}", "passed") for number in range(40)]
    grid = [stack("a", *tests, entry("test_odd", "known-bug"))]
    assert list(rows(terminal.render(grid))) == ["test_odd"]
    assert "40 more scenarios passed" in picture.render(grid)
    assert "| test_39 | ✅ |" in markdown.render(grid).partition("<details>")[2]


def test_tests_of_one_name_in_two_files_keep_their_own_rows():
    grid = [stack("a", entry("test_x", "passed"), entry("test_x", "failed", file="test_b.py"))]
    assert rows(terminal.render(grid)) == {
        "test_a.py::test_x": ["pass"],
        "test_b.py::test_x": ["FAIL"],
    }


def test_runs_on_the_same_versions_add_up_and_others_replace():
    first = stack("a", entry("test_x", "failed"), entry("test_y", "passed"), status="failed")
    (merged,) = results.merge([first, stack("a", entry("test_x", "passed"))])
    assert (merged.status, len(merged.tests)) == ("passed", 2)
    upgraded = stack("a", entry("test_x", "passed"), installed={"peft": "2"})
    assert results.merge([first, upgraded]) == [upgraded]
    assert len(results.merge([first, stack("a", overrides=["peft==1"])])) == 2


def test_results_survive_json_and_other_files_are_refused(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(results.to_json(GRID), encoding="utf-8-sig")
    assert results.load(path) == GRID
    for text in ("", "[]", results.to_json(GRID)[:-40], '{"format": "pytest-zero3-report"}'):
        path.write_text(text)
        with pytest.raises(Zero3Error, match="holds no matrix results"):
            results.load(path)
    path.write_text(json.dumps({"format": results.FORMAT, "version": 2}))
    with pytest.raises(Zero3Error, match="has version 2"):
        results.load(path)


def test_the_command_for_a_known_bug_shows_its_failure():
    args = narrow(["-k", "save or load", "--zero-stage=3"], entry("test_save", "known-bug"))
    assert args == ["--zero-stage=3", "--runxfail", "-k", "test_save[zero3-ws2]"]


@pytest.mark.parametrize(
    ("line", "paths"),
    [
        ("-m trl -k trl --zero-stage 3 -xk trl --junitxml trl/out.xml", []),
        ("-q trl", ["trl"]),
        ("--zero-stage=3 trl", ["trl"]),
        ("--log-level=INFO trl", ["trl"]),
        ("--log-cli-level INFO -W error trl", ["trl"]),
        ("--dist loadfile --verbosity 1 --cov-fail-under 3", []),
        ("--runxfail typo.py::test_a", ["typo.py::test_a"]),
        ("--pyargs some.module", ["some.module"]),
    ],
)
def test_which_arguments_name_tests(line, paths, tmp_path, monkeypatch):
    (tmp_path / "trl").mkdir()
    monkeypatch.chdir(tmp_path)
    assert list(arguments.parse(line.split()).paths) == paths
