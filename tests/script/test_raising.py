"""Which exception counts as a script's, where one was raised on top of another."""

import contextlib

import pytest

from pytest_zero3.script.rank.raising import raised
from tests.cli.test_run import run
from tests.script.worlds import ENGINE


class Named:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, frames):
        raise KeyError("clean-up")


class Starred(Named):
    def __exit__(self, *args):
        raise KeyError("clean-up")


@contextlib.contextmanager
def generator():
    try:
        yield
    finally:
        raise KeyError("clean-up")


@contextlib.contextmanager
def translating():
    try:
        yield
    except ValueError as error:
        raise KeyError("translated") from error


def message_of(action):
    try:
        action()
    except KeyError as error:
        return raised(error)["error"]["message"].strip("'")


@pytest.mark.parametrize(
    ("manager", "message"),
    [(Named, "first"), (Starred, "first"), (generator, "first"), (translating, "translated")],
)
def test_a_failed_clean_up_does_not_hide_what_was_leaving_the_block(manager, message):
    def action():
        with manager(), manager():
            raise ValueError("first")

    assert message_of(action) == message


def test_nor_does_a_failed_hook():
    def on_exception(exception):
        raise KeyError("hook")

    def action():
        try:
            raise ValueError("first")
        except ValueError as error:
            on_exception(error)

    assert message_of(action) == "first"


def test_an_exception_that_the_script_handled_does_not_count():
    def action():
        try:
            raise ValueError("handled")
        except ValueError:
            with Named():
                pass

    assert message_of(action) == "clean-up"


def test_the_cause_is_that_of_the_first_exception(tmp_path):
    script = f"""{ENGINE}
class Block:
    def __enter__(self): pass
    def __exit__(self, *args): self.absent

build(net := torch.nn.Linear(9, 9))
with Block():
    net.load_state_dict(torch.nn.Linear(9, 9).state_dict())
"""
    status, text = run(tmp_path, "train.py", script=script)
    assert (status, "fix:   load them inside deepspeed.zero.GatheredParameters" in text) == (
        1,
        True,
    )
    assert "has no attribute 'absent'" in text
