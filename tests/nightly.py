"""The mark of the tests that CI has no time for. The nightly workflow runs them."""

import os

import pytest

nightly = pytest.mark.skipif(not os.environ.get("TEST_ALL"), reason="runs with TEST_ALL=1")
