"""Train a model under ZeRO and with plain torch, and compare the weights that each ends with."""

from pytest_zero3.parity.check import assert_parity
from pytest_zero3.parity.training import MicroBatch, Training
from pytest_zero3.parity.verdict import Parity, ParityError

__all__ = ["MicroBatch", "Parity", "ParityError", "Training", "assert_parity"]
