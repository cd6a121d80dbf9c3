"""Whatever happens to a rank fails that test alone, with the rank and the cause."""

import os
import signal
import sys

import psutil
import pytest

from tests.nightly import nightly
from tests.sessions import Session, eventually

TESTS = """
import ctypes, os, re, signal, subprocess, sys, time
import psutil, pytest

def leave_a_process():
    subprocess.Popen(["sleep", "1000"])

def kill(process):
    process.kill()
    time.sleep(1000)  # or the test could be over before the signal is delivered

def flood():
    while True:
        print("x" * 10_000)

def explode():
    raise ValueError("went wrong")

FAULTS = {
    "raises": explode,
    "segfaults": lambda: ctypes.string_at(0),
    "is_killed": lambda: (leave_a_process(), os.kill(os.getpid(), signal.SIGKILL)),
    "stops": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exits_0": lambda: os._exit(0),
    "calls_sys_exit": lambda: sys.exit(0),
    "host_is_killed": lambda: (leave_a_process(), kill(psutil.Process().parent())),
    "torchrun_is_killed": lambda: kill(psutil.Process().parent().parent()),
}
SLOW = {
    "sleeps": lambda: time.sleep(1000),
    "floods": flood,
    "holds_the_gil": lambda: re.match("(a+)+b", "a" * 99),
}
short = pytest.mark.zero(timeout=3)
NAMES = [*FAULTS, *(pytest.param(name, marks=short) for name in SLOW)]

@pytest.mark.parametrize("when", ["fault", "after"])
@pytest.mark.parametrize("name", NAMES)
def test_rank_1(zero_world, name, when):
    zero_world.barrier()
    if when == "fault" and zero_world.rank == 1:
        (FAULTS | SLOW)[name]()
    zero_world.barrier()

@pytest.mark.parametrize("then", ["return", "barrier"])
def test_save_on_rank_0(zero_world, then):
    import torch
    engine = zero_world.initialize(torch.nn.Linear(7, 5))
    if zero_world.rank == 0:
        engine.save_16bit_model(str(zero_world.tmp_path))
    if then == "barrier":
        zero_world.barrier()

def test_slow_is_no_deadlock(zero_world):
    if zero_world.rank == 1:
        time.sleep(4.12)  # between two heartbeats
    zero_world.barrier()
    if zero_world.rank == 0:  # so rank 1 finishes while the last word from here is "waiting"
        time.sleep(0.3)

def test_only_loopback(zero_world):
    zero_world.barrier()
    controller = psutil.Process().parent().parent().parent()
    listening = {
        connection.laddr.ip
        for process in [controller, *controller.children(recursive=True)]
        for connection in process.net_connections("tcp")
        if connection.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}

@pytest.mark.timeout(2)
def test_pytest_timeout(zero_world):
    time.sleep(1000)
"""

CAUSES = {
    "raises": ["ValueError: went wrong", "rank 1: failed as shown above"],
    "segfaults": ["rank 1 was killed by SIGSEGV"],
    "is_killed": ["rank 1 was killed by SIGKILL"],
    "stops": ["rank 1 was stopped by SIGSTOP"],
    "exits_0": ["rank 1 exited with status 0 before the test was over"],
    "calls_sys_exit": ["SystemExit: 0", "rank 1: failed as shown above"],
    "host_is_killed": ["the host of rank 1 died"],
    "torchrun_is_killed": ["torchrun was killed by SIGKILL"],
    "sleeps": ["timed out after 3 s", "rank 0: waiting in barrier", "time.sleep(1000)"],
    "floods": ["timed out after 3 s", "in flood"],
    "holds_the_gil": ["timed out after 3 s", "rank 1: silent"],
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    # A fault that was noticed only at this deadline would be reported as a timeout.
    arguments = ["--zero-stage=3", "--zero-timeout=100", "--zero-device=cpu"]
    return Session(tmp_path_factory.mktemp("faults"), *arguments, files={"test_a.py": TESTS}).wait()


@pytest.mark.parametrize("name", CAUSES)
def test_a_fault_fails_one_test_with_its_cause(session, name):
    test = session[f"test_rank_1[{name}-fault]"]
    assert test["outcome"] == "failed"
    for cause in CAUSES[name]:
        assert cause in test["failure"]["text"]
    assert session[f"test_rank_1[{name}-after]"]["outcome"] == "passed"


def test_output_survives_a_crash_and_is_bounded(session):
    assert "Fatal Python error: Segmentation fault" in session.output
    assert "in match" in session.output  # the stack of the rank that held the GIL
    assert "characters left out" in session.output
    assert len(session.output) < 1_000_000


@pytest.mark.parametrize("then", ["return", "barrier"])
def test_a_save_on_rank_0_alone_is_named_before_the_deadline(session, then):
    text = session.failure(f"test_save_on_rank_0[{then}]")
    assert text.startswith("deadlock: ")
    assert "engine.save_16bit_model(str(zero_world.tmp_path))" in text
    assert "`if rank == 0:`" in text
    assert {"return": "rank 1: finished", "barrier": "rank 1: waiting in barrier"}[then] in text


def test_waiting_for_a_slow_rank_is_no_deadlock(session):
    assert session["test_slow_is_no_deadlock"]["outcome"] == "passed"


def test_a_world_listens_on_loopback_only(session):
    assert session["test_only_loopback"]["outcome"] == "passed"


def test_pytest_timeout_works_in_ranks(session):
    assert "from pytest-timeout" in session.failure("test_pytest_timeout")


def test_nothing_is_left(session):
    eventually(lambda: not session.processes(), 10)


WAITS = """
import pathlib, subprocess, time

def test_waits(zero_world):
    import torch
    zero_world.train(zero_world.initialize(torch.nn.Linear(7, 5)))
    subprocess.Popen(["sleep", "1000"])
    zero_world.barrier()
    pathlib.Path("running").touch()
    time.sleep(1000)
"""


def listening(connections):
    return {each.laddr for each in connections if each.status == "LISTEN"}


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
@pytest.mark.parametrize(
    "name",
    [pytest.param("SIGINT", marks=nightly), pytest.param("SIGTERM", marks=nightly), "SIGKILL"],
)
def test_nothing_outlives_the_controller(tmp_path, name):
    shared_memory = set(os.listdir("/dev/shm"))
    session = Session(tmp_path, "--zero-stage=3", files={"test_a.py": WAITS})
    eventually((tmp_path / "running").exists)
    running = session.processes()
    ports = listening(each for process in running for each in process.net_connections())
    assert len(running) >= 8  # the controller, torchrun, and twice a host, a child and a sleep
    assert ports

    session.process.send_signal(getattr(signal, name))
    assert session.wait().status == (2 if name == "SIGINT" else -getattr(signal, name))
    eventually(lambda: not session.processes(), 10)
    # A dying process loses its environment, by which it is found, before its sockets are closed.
    eventually(lambda: not ports & listening(psutil.net_connections()), 10)
    # Another test may be using some for a while.
    eventually(lambda: set(os.listdir("/dev/shm")) <= shared_memory, 60)
