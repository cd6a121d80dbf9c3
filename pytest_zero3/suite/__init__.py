"""The regression scenarios: ``pytest --pyargs pytest_zero3.suite --zero-stage=3``.

Libraries are imported inside the tests, so that a missing or broken one costs only its own
scenarios, and the controller, which runs none of them, imports none.
"""

import pytest

pytest.register_assert_rewrite("pytest_zero3.suite.invariants")
