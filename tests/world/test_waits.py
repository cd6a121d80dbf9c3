from traceback import FrameSummary

import pytest

from pytest_zero3.world.worker import waits


@pytest.mark.parametrize(
    ("folder", "communicates"), [("site-packages", False), ("links", False), ("mine", True)]
)
def test_a_librarys_housekeeping_defers_no_deadlock_where_a_stack_links_to_it(
    tmp_path, folder, communicates
):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "links").symlink_to(tmp_path / "site-packages")
    stack = [FrameSummary(str(tmp_path / folder / "tqdm" / "_monitor.py"), 60, "run")]
    assert waits.may_communicate(stack, None) == communicates
