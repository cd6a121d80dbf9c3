"""The docs' examples run, and their generated pages and links are current."""

import re
import runpy
from pathlib import Path

import pytest

from tests.nightly import nightly
from tests.sessions import Session

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == GENERATED[name](), "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_a_section_find_it(page):
    def anchors(file):
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page))] == []


@nightly
def test_the_examples_pass(tmp_path):
    files = {
        f"test_{page.stem.replace('-', '_')}_{number}.py": block
        for page in PAGES
        for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
        if "def test_" in block
    }
    count = len(files)
    files["conftest.py"] = "from pytest_zero3.suite.conftest import case, pytest_configure"
    session = Session(tmp_path, "--zero-stage=3", files=files).wait()
    assert [test["outcome"] for test in session.report["tests"]] == ["passed"] * count
    assert count >= 5
