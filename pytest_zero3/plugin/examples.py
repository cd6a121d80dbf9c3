"""Hypothesis across ranks: one engine in the controller, and a world for each example.

Engines on every rank would not stay in step, even with one seed: they shrink by what each rank
saw. And an engine inside a world would die with it, at the first hang.
"""

from __future__ import annotations

import base64
import inspect
import pickle
from collections.abc import Callable
from typing import Any

import pytest

from pytest_zero3.errors import Zero3Error
from pytest_zero3.plugin import _compat, attached
from pytest_zero3.plugin.merge import add_text, fault_reports
from pytest_zero3.world.messages import Error
from pytest_zero3.world.records import Fault

Reports = list[pytest.TestReport]


class _Falsified(Exception):
    def __init__(self, reports: Reports, example: dict[str, Any]) -> None:
        self.reports, self.example = reports, example


class _Settled(BaseException):
    """A skip or an expected failure, which holds for the whole test."""

    def __init__(self, reports: Reports) -> None:
        self.reports = reports


class _Quit(BaseException):
    """Carries ``pytest.exit`` past Hypothesis, which would take it for a failure to shrink."""


def is_property(item: pytest.Item) -> bool:
    return bool(getattr(getattr(item, "obj", None), "is_hypothesis_test", False))


def is_discard(error: Error) -> bool:
    """Whether this is how ``assume()`` ends an example."""
    return error["type"] == "UnsatisfiedAssumption"


def _encode(example: dict[str, Any]) -> str:
    try:
        if any(type(value).__name__ == "DataObject" for value in example.values()):
            raise TypeError("st.data() draws while the test runs")
        return base64.b64encode(pickle.dumps(example)).decode()
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise _Settled([]) from Zero3Error(
            f"an example cannot be sent to the ranks ({error}); draw plain data in @given, with "
            "@st.composite if need be, and build objects from it in the test"
        )


def search(item: Any, run_example: Callable[[str], Reports]) -> Reports:
    """In the controller: the reports of the smallest failing example, or of the last one."""
    import hypothesis

    test = getattr(item.obj, "__func__", item.obj)
    inner = test.hypothesis.inner_test
    # What @given has left in the signature are `self` and fixtures, which live in the ranks.
    undrawn = dict.fromkeys(inspect.signature(test).parameters)
    latest: Reports = []

    def in_a_world(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(inner).bind(*args, **kwargs).arguments
        example = {name: value for name, value in given.items() if name not in undrawn}
        try:
            reports = run_example(_encode(example))
        except pytest.exit.Exception as error:
            raise _Quit from error
        errors = [attached.error_of(report) for report in reports if report.failed]
        hypothesis.assume(not (errors and all(error and is_discard(error) for error in errors)))
        latest[:] = reports
        if any(report.failed for report in reports):
            raise _Falsified(reports, example)
        if any(report.skipped for report in reports):
            raise _Settled(reports)

    try:
        # By node id, so that each stage and size has its own examples in the database.
        settings = {"deadline": None, "report_multiple_bugs": False}
        _compat.run_property(test, in_a_world, item.nodeid, undrawn, **settings)
    except _Falsified as error:
        failure = next(report for report in error.reports if report.failed)
        lines = [f"{name}={value!r}" for name, value in error.example.items()]
        add_text(failure, "Falsifying example", "\n".join(lines))
        return error.reports
    except _Quit as leaving:
        raise leaving.__cause__ or leaving from None
    except _Settled as settled:
        return settled.reports or fault_reports(item, Fault("Zero3Error", str(settled.__cause__)))
    except Exception as error:  # a health check, a flaky example or a broken strategy
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
        for cause in getattr(error, "exceptions", []):
            text += "".join(f"\n{each.longreprtext}" for each in getattr(cause, "reports", []))
        return fault_reports(item, Fault(type(error).__name__, text), "call")
    return latest or fault_reports(item, Fault("Zero3Error", "Hypothesis ran no example"), "call")


def bind(item: Any, encoded: str) -> None:
    """In a rank: make the test run this one example."""
    from hypothesis import HealthCheck, Phase, example, given, settings, strategies

    inner = item.obj.hypothesis.inner_test
    owner = [item.obj.__self__] if inspect.ismethod(item.obj) else []

    def one_example(**fixtures: Any) -> None:
        __tracebackhide__ = True
        raised: list[BaseException] = []

        # assume(), note() and event() need Hypothesis around them, but it must not see a failure.
        @settings(phases=[Phase.explicit], deadline=None, suppress_health_check=list(HealthCheck))
        @example(None)
        @given(strategies.none())
        def in_context(_: None) -> None:
            __tracebackhide__ = True
            try:
                inner(*owner, **fixtures, **pickle.loads(base64.b64decode(encoded)))
            except BaseException as error:
                raised.append(error)

        in_context()
        if raised:
            raise raised[0]

    one_example.__wrapped__ = inner  # type: ignore[attr-defined]
    item.obj = one_example
